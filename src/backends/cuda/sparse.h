// The operations of ops/sparse.h, for every card. select.h has SelectOp.
#pragma once

#include "ops/sparse.h"

namespace expertly::gpu {

void transform_heads(const HeadsOp& op, Stream stream);
void pool(const PoolOp& op, Stream stream);

size_t sparse_scratch_bytes(const SparseAttentionOp& op);  // for Hopper's kernel too
void attend_sparsely(const SparseAttentionOp& op, std::byte* scratch, Stream stream);

}  // namespace expertly::gpu
