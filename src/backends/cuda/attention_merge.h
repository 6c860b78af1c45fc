// The second kernel of decode attention, for splits that had thread blocks of their own.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/cuda/dispatch.h"
#include "ops/gate.h"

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

// A gate, if it has heads, must have no norm. If `rounded` has rows, that copy is stored in place of y.
void merge_splits(const AttentionOp& op, const SplitResults& results, Stream stream, const GateOp& gate = {},
                  const QuantizeOp& rounded = {});

// For a few tokens, the merge can do MLA's value projection too. It then leaves op.y unwritten.
bool merge_can_project(const AttentionOp& op, const LinearOp& projection);
void merge_and_project(const AttentionOp& op, const SplitResults& results, const LinearOp& projection,
                       Stream stream);

}  // namespace expertly::gpu
