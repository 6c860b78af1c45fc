#pragma once

#include "backends/cuda/teams.cuh"

namespace expertly::gpu {

// A team that only reduces. The two halves of a warp need not call it together.
struct HalfWarpTeam {
  __device__ static int rank() { return static_cast<int>(threadIdx.x % 16); }
  __device__ static int size() { return 16; }
  __device__ static float sum(float value) {
    return reduce_lanes<16>(value, [](float a, float b) { return a + b; }, lanes());
  }
  __device__ static float max(float value) {
    return reduce_lanes<16>(value, [](float a, float b) { return fmaxf(a, b); }, lanes());
  }

 private:
  __device__ static unsigned lanes() { return 0xFFFFU << (threadIdx.x & 16); }
};

}  // namespace expertly::gpu
