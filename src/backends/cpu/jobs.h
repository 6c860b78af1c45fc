#pragma once

#include "ops/backend.h"

namespace expertly::cpu {

void run_job(const Job& job);
void run_rows(const RowOp& op);

}  // namespace expertly::cpu
