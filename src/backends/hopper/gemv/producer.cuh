// The producer warp that fills one consumer warpgroup's ring.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper::gemv {

// Two lanes take each strip, one for each half.
//
// A load waits behind all that the GPU has asked for before it, so a full ring of requests would add
// microseconds to the loads of the token, here and in the launch before. Until the token has come, only a few
// stages are on their way at once.
__device__ __forceinline__ void produce(const Problem& problem, bool routed, bool up, SharedMemory memory,
                                        int group) {
  Header& header = memory.header();
  const int lane = gpu::WarpTeam::rank();
  const int half = lane % 2;
  const StripCoords coords(problem, 4 * group + lane / 2);
  const bool fetches = lane < 8 && coords.exists;
  const int bytes = __popc(__ballot_sync(gpu::kAllLanes, fetches)) * problem.half_bytes;
  if (bytes == 0) return;
  ptx::prefetch_tensor_map(problem.map);

  const Weights& weights = problem.gemm.weights;
  const int shift = is_four_bit(weights.format) ? 3 : 0;  // from rows to lines
  const int lines = ptx::opaque((weights.rows + (1 << shift) - 1) >> shift);
  int line = ptx::opaque((coords.first_output >> shift) + half * (weights.parts > 1 ? lines : 8 >> shift));
  const uint32_t first_stage =
      ptx::opaque(ptx::shared_address(memory.at<uint8_t>(coords.ring + half * problem.half_pitch)));
  // Routed weights can be fetched only once the consumers have chosen the experts.
  if (routed) {
    if (up) gpu::grid_dependency_wait();
    barrier(header.chosen).wait_or_trap(0);
    line += coords.expert(problem, header) * weights.parts * lines;
  }

  RingCursor cursor;
#pragma unroll 1
  for (int k_tile = 0; k_tile < problem.k_tiles; ++k_tile, cursor.advance(problem.stages)) {
    __syncwarp();
    if (k_tile >= problem.early_stages && k_tile < problem.stages &&
        !*static_cast<volatile bool*>(&header.staged))
      barrier(header.full[group][k_tile - problem.early_stages]).wait_or_trap(0);
    if (k_tile == problem.stages)
      gpu::grid_dependency_wait();  // however long they take, it must not count as a hang
    if (k_tile >= problem.stages) barrier(header.empty[group][cursor.stage]).wait_or_trap(cursor.parity ^ 1);
    Barrier& full = barrier(header.full[group][cursor.stage]);
    if (lane == 0) full.arrive_expecting(bytes);
    if (!fetches) continue;
    ptx::tma_load_3d(first_stage + cursor.stage * problem.stage_bytes, problem.map, 0, line,
                     k_tile * problem.blocks, ptx::shared_address(&full), ptx::kEvictFirst);
  }
}

}  // namespace expertly::hopper::gemv
