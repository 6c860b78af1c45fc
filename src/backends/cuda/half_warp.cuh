#pragma once

#include "backends/cuda/teams.cuh"

namespace expertly::gpu {

// A team that only sums. The two halves of a warp need not call it together.
struct HalfWarpTeam {
  __device__ static int rank() { return static_cast<int>(threadIdx.x % 16); }
  __device__ static int size() { return 16; }
  __device__ static float sum(float value) {
    const unsigned half = 0xFFFFU << (threadIdx.x & 16);
#pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) value += __shfl_xor_sync(half, value, distance);
    return value;
  }
};

}  // namespace expertly::gpu
