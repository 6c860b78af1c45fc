// The producer warp that fills one consumer warpgroup's ring.
#pragma once

#include "backends/hopper/choose.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/hopper/head_start.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper::gemv {

// Returns the id of choice i in lane i. `up` lets `down` launch only when the router has finished, so `down`
// chooses without waiting.
template <int kExperts, class Rules>
__device__ __forceinline__ int choose_ids(const Params& params) {
  const auto await_router = [&] {
    if (params.kind == Params::Kind::down) return;
    gpu::grid_dependency_wait();
    gpu::launch_dependents();
  };
  if (params.logits) {
    Chooser<kExperts, Rules> chooser(params.route);
    await_router();
    return chooser.choose(reinterpret_cast<const float2*>(params.logits));
  }
  await_router();
  return lane() < params.experts.top_k ? ptx::load_past_l1(params.experts.ids + lane()) : 0;
}

// Two lanes take each strip, one for each half.
template <int kExperts, class Rules>
__device__ __forceinline__ void produce(const Params& params, const Problem& problem, SharedMemory memory,
                                        int group) {
  const int strip = problem.strip_of(4 * group + lane() / 2);
  const Run run(problem, strip, lane() % 2);
  const bool fetches = lane() < 8 && run.exists;
  const int bytes = __popc(__ballot_sync(gpu::kAllLanes, fetches)) * problem.half_bytes;
  const bool down = params.kind == Params::Kind::down;
  if (group == kGroups - 1 && lane() == 0) prefetch(params.shared_down, 0);
  if (bytes == 0 && group > 0) return;
  ptx::prefetch_tensor_map(problem.map);

  const Weights& weights = problem.gemm.weights;
  const int shift = is_four_bit(weights.format) ? 3 : 0;  // from rows to the map's lines
  const int lines = (weights.rows + (1 << shift) - 1) >> shift;
  int line = (run.first_output >> shift) + run.part * lines;
  const uint32_t first_stage =
      ptx::shared_address(memory.at<uint8_t>(problem.ring + (2 * strip + lane() % 2) * problem.half_pitch));
  if (&problem == params.problems) {
    const int id = choose_ids<kExperts, Rules>(params);
    line += nearest_expert(problem, __shfl_sync(gpu::kAllLanes, id, run.choice)) * weights.parts * lines;
    if (group == 0) {
      if (lane() < kMaxChoices) memory.header().ids[lane()] = id;
      memory.chosen().arrive_as_warp(lane());
    }
  }

  if (down && params.takes_turns) await_turn(params.turn, memory.progress());
  RingCursor cursor;
#pragma unroll 1
  for (int k_tile = 0; k_tile < problem.k_tiles && bytes > 0; ++k_tile, cursor.advance(problem.stages)) {
    if (k_tile >= problem.stages) {
      await_release(memory.empty(group, cursor.stage), cursor.parity ^ 1);
    } else if (k_tile >= problem.early_stages && memory.progress() != Progress::staged) {
      memory.full(group, k_tile - problem.early_stages).wait_or_trap(0);
    }
    Barrier& full = memory.full(group, cursor.stage);
    if (lane() == 0) full.arrive_expecting(bytes);
    if (fetches)
      ptx::tma_load_3d(first_stage + cursor.stage * problem.stage_bytes, problem.map, 0, line,
                       k_tile * problem.column_blocks, ptx::shared_address(&full), ptx::kEvictFirst);
    __syncwarp();
    if (problem.prefetches_rest && k_tile + 1 == problem.stages) {
#pragma unroll 1
      for (int later = k_tile + 1; later < problem.k_tiles && fetches; ++later)
        ptx::tma_prefetch_3d(problem.map, 0, line, later * problem.column_blocks);
      __syncwarp();
    }
  }
  if (params.takes_turns && group == 0) pass_turn(params.turn);
}

}  // namespace expertly::hopper::gemv
