#pragma once

#include "ops/sparse.h"

namespace expertly::hopper {

// The answer depends on the model's shape alone.
bool has_sparse_kernel(const SparseAttentionOp& op);
void attend_sparsely(const SparseAttentionOp& op, std::byte* scratch, Stream stream);

}  // namespace expertly::hopper
