// The warp that fills one warpgroup's ring.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/gemv/block.cuh"

namespace expertly::hopper::gemv {

// Two lanes take each strip, one for each half.
//
// A load waits behind all that the GPU has asked for before it, so a full ring of requests would add
// microseconds to the loads of the token, here and in the pass before. Until the token has come, only a few
// stages are on their way at once.
__device__ __forceinline__ void feed(const Part& part, bool routed, bool up, Memory memory, int group) {
  Header& header = memory.header();
  const int lane = gpu::WarpTeam::rank();
  const int half = lane % 2;
  const Place place(part, 4 * group + lane / 2);
  const bool fetches = lane < 8 && place.exists;
  const int bytes = __popc(__ballot_sync(gpu::kAllLanes, fetches)) * part.half_bytes;
  if (bytes == 0) return;
  prefetch_map(part.map);

  const Weights& weights = part.gemm.weights;
  const int shift = is_four_bit(weights.format) ? 3 : 0;  // from rows to lines
  const int lines = kept((weights.rows + (1 << shift) - 1) >> shift);
  int line = kept((place.first_output >> shift) + half * (weights.parts > 1 ? lines : 8 >> shift));
  const uint32_t first_stage =
      kept(gpu::shared_address(memory.at<uint8_t>(place.ring + half * part.half_pitch)));
  if (routed) {
    if (up) gpu::grid_dependency_wait();
    barrier(header.chosen).wait_or_trap(0);
    line += place.expert(part, header) * weights.parts * lines;
  }

  Turn turn;
#pragma unroll 1
  for (int step = 0; step < part.steps; ++step, turn.advance(part.stages)) {
    __syncwarp();
    if (step >= part.early_stages && step < part.stages && !*static_cast<volatile bool*>(&header.staged))
      barrier(header.full[group][step - part.early_stages]).wait_or_trap(0);
    if (step == part.stages)
      gpu::grid_dependency_wait();  // however long they take, it must not count as a hang
    if (step >= part.stages) barrier(header.empty[group][turn.stage]).wait_or_trap(turn.parity ^ 1);
    Barrier& full = barrier(header.full[group][turn.stage]);
    if (lane == 0) full.arrive_expecting(bytes);
    if (!fetches) continue;
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(first_stage + turn.stage * part.stage_bytes),
        "l"(&part.map), "r"(line), "r"(step * part.blocks), "r"(gpu::shared_address(&full)), "l"(kEvictFirst)
        : "memory");
  }
}

}  // namespace expertly::hopper::gemv
