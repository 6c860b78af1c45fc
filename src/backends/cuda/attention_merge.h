// The second kernel of decode attention, for strands that had thread blocks of their own.
#pragma once

#include "backends/cuda/attention_plan.h"

namespace expertly::gpu {

struct Mass;

// What the first kernel leaves.
struct StrandResults {
  Strands strands;
  int step_keys = 0;
  int width = 0;            // of values, with padding
  Mass* masses = nullptr;   // [decoding * heads, strands.most]
  float* values = nullptr;  // [decoding * heads, strands.most, width]
};

void merge_strands(const AttentionOp& op, const StrandResults& results, Stream stream);

// For a few tokens, the merge can do MLA's value projection too. It then leaves op.y unwritten.
bool merge_can_project(const AttentionOp& op, const LinearOp& projection);
void merge_and_project(const AttentionOp& op, const StrandResults& results, const LinearOp& projection,
                       Stream stream);

}  // namespace expertly::gpu
