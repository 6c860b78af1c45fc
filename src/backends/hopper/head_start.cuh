// The device's side of head_start.h.
#pragma once

#include "backends/hopper/head_start.h"
#include "backends/ptx/evict.cuh"

namespace expertly::hopper {

// The expert may be another rank's, or none.
__device__ __forceinline__ void prefetch(const HeadStart& start, int expert) {
  if (expert < 0 || expert >= start.experts) return;
  const std::byte* piece =
      start.weights + expert * start.expert_bytes + int64_t{blockIdx.x} * start.block_step;
  ptx::bulk_prefetch_streaming(piece, start.piece_bytes);
}

}  // namespace expertly::hopper
