// Copies of the tokens in the sort's order, which a grouped GEMM can fetch by TMA instead of gathering them.
#pragma once

#include "backends/cuda/dispatch.h"

namespace expertly::gpu {

struct SpreadOp {
  const void* from;
  void* to;
  int pieces;  // of 16 bytes, in a row
  const float* scales_from;
  float* scales_to;
  int scales;  // in a row; BF16 has none
};

void spread_rows(const SortOp& sort, const SpreadOp& op, Stream stream);

}  // namespace expertly::gpu
