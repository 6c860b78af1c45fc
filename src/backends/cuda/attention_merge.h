// The second kernel of decode attention, for splits that had thread blocks of their own.
#pragma once

#include "backends/cuda/attention_plan.h"

namespace expertly::gpu {

struct SoftmaxState;

// The partial results that the attention kernel leaves in scratch.
struct SplitResults {
  KvSplits splits;
  int kv_tile_keys = 0;
  int width = 0;                   // a row's values, with padding
  SoftmaxState* states = nullptr;  // [decoding * heads, splits.max_splits]
  float* values = nullptr;         // [decoding * heads, splits.max_splits, width]
};

void merge_splits(const AttentionOp& op, const SplitResults& results, Stream stream);

// For a few tokens, the merge can do MLA's value projection too. It then leaves op.y unwritten.
bool merge_can_project(const AttentionOp& op, const LinearOp& projection);
void merge_and_project(const AttentionOp& op, const SplitResults& results, const LinearOp& projection,
                       Stream stream);

}  // namespace expertly::gpu
