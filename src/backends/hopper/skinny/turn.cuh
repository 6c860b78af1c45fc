// Launches take turns at fetching weights. One that fetched sooner would only slow the launch before it, and
// leave memory idle between the two. The whole producer warp must call each function.
#pragma once

#include "backends/hopper/skinny/block.cuh"

namespace expertly::hopper::skinny {

// For each thread block, the number of the last launch that has had its turn. It is no more than a hint, as
// launches in other streams write here too.
static __device__ volatile uint32_t passed_turns[256];

// The wait ends with the launch before, if not sooner, so a turn that is never passed costs only time.
__device__ __forceinline__ void await_turn(uint32_t turn, SharedMemory memory) {
  const volatile uint32_t& last = passed_turns[blockIdx.x % std::size(passed_turns)];
  while (last != turn - 1 && memory.progress() == Progress::waiting) {
  }
  __syncwarp();
}

// The block has asked for all its weights. It also speaks for the blocks that a larger grid would have had.
__device__ __forceinline__ void pass_turn(uint32_t turn) {
  const uint32_t block = blockIdx.x + gpu::WarpTeam::rank() * gridDim.x;
  if (block < std::size(passed_turns)) passed_turns[block] = turn;
}

}  // namespace expertly::hopper::skinny
