// Dense and expert products, cut into panels and shared among threads.
#pragma once

#include "ops/backend.h"

namespace expertly::cpu {

size_t linear_scratch_bytes(const LinearOp& op);
void linear(const LinearOp& op, std::byte* scratch);

size_t experts_scratch_bytes(const ExpertsOp& op);
void experts(const ExpertsOp& op, std::byte* scratch);

}  // namespace expertly::cpu
