#pragma once

#include "ops/backend.h"

namespace expertly::cpu {

void run_job(const Job& job);

}  // namespace expertly::cpu
