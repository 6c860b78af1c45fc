#pragma once

#include "ops/sparse.h"

namespace expertly::cpu {

void transform_heads(const HeadsOp& op);
void pool(const PoolOp& op);

size_t selection_scratch_bytes(const SelectOp& op);
void select(const SelectOp& op, std::byte* scratch);

size_t attention_scratch_bytes(const SparseAttentionOp& op);
void attend(const SparseAttentionOp& op, std::byte* scratch);

}  // namespace expertly::cpu
