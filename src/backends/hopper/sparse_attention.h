#pragma once

#include "ops/sparse.h"

namespace expertly::hopper {

// The answer depends on the model's shape alone.
bool has_sparse_kernel(const SparseAttentionOp& op);

// `follows_choice` says that select() has just been launched for a batch that only decodes. The kernel then
// fetches its queries, and takes the keys that were not chosen, while the choice is made.
void attend_sparsely(const SparseAttentionOp& op, bool follows_choice, std::byte* scratch, Stream stream);

}  // namespace expertly::hopper
