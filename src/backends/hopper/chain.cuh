// The device's side of chain.h.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/chain.h"
#include "backends/hopper/pipeline.cuh"

namespace expertly::hopper {

struct SharedBytes {
  uint8_t* bytes;

  // Without the shuffle, the compiler reads a special register for the address at each use, which takes 25
  // cycles.
  __device__ explicit SharedBytes(const uint8_t* start)
      : bytes(static_cast<uint8_t*>(__cvta_shared_to_generic(uniform(ptx::shared_address(start))))) {}

  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(bytes + offset);
  }
};

// A producer's wait for a stage to come back. However long the launch before takes, that is no hang.
__device__ __forceinline__ void await_release(Barrier& empty, uint32_t parity) {
  if (empty.try_wait(parity)) return;
  gpu::grid_dependency_wait();
  empty.wait_or_trap(parity);
}

// The wait ends with the launch before, if not sooner, so a turn that is never passed costs only time. The
// whole warp must call.
__device__ __forceinline__ void await_turn(const Turn& turn, const volatile Progress& progress) {
  const volatile uint32_t& last = turn.passed[blockIdx.x % Turn::kBlocks];
  while (last != turn.number - 1 && progress == Progress::waiting) {
  }
  __syncwarp();
}

// The block has asked for all its weights. Its warp also speaks for the blocks that a larger grid would have
// had.
__device__ __forceinline__ void pass_turn(const Turn& turn) {
  const uint32_t block = blockIdx.x + gpu::WarpTeam::rank() * gridDim.x;
  if (block < Turn::kBlocks) turn.passed[block] = turn.number;
}

}  // namespace expertly::hopper
