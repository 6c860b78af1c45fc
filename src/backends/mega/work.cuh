// The consumers' side: they do each task, and raise its signal.
#pragma once

#include "backends/cuda/dispatch.cuh"
#include "backends/mega/exchange.cuh"
#include "backends/mega/params.cuh"
#include "backends/ptx/memory.cuh"
#include "ops/route.h"

namespace expertly::mega {

// Does a task that is no GEMM, with its stage as working memory. A phase's `count` tasks share its pieces.
template <class L>
__device__ __forceinline__ void do_non_gemm_task(const LayerParams& params, Phase phase,
                                                 const gpu::Tile& tile, uint8_t* stage) {
  constexpr ConsumerTeam<L::kConsumerThreads> kTeam{};
  constexpr int kWarps = L::kConsumerThreads / 32;
  static_assert(sizeof(gpu::SortMemory) <= L::Shared::kStageBytes);
  const bool across_ranks = params.tasks.across_ranks();
  const int index = tile.row_tile;
  const int count = params.tasks[phase];
  const int warp = kTeam.rank() / 32;
  if (across_ranks && phase == params.tasks.last() && is_broken(params.exchange.peers)) {
    spoil_share(kTeam, params.exchange, index, count);
  } else if (phase == Phase::quantize) {
    for (int64_t share = index; share * (kTeam.size() / gpu::kQuantizeLanes) < params.quantize.groups();
         share += count)
      gpu::quantize_share(kTeam, params.quantize, share);
  } else if (phase == Phase::route) {
    const int token = index * params.routing_warps + warp;
    if (warp >= params.routing_warps || token >= params.route.tokens) return;
    route_token(gpu::WarpTeam{}, params.route, static_cast<const float*>(params.gemms[0].gemm.y.data), token,
                reinterpret_cast<uint32_t*>(stage) + warp * route_words(params.route));
  } else if (phase == Phase::offer) {
    offer_share(kTeam, params.exchange, index, count);
  } else if (phase == Phase::sort) {
    gpu::SortOp sort = params.sort;
    if (across_ranks) sort.pairs = offered_pairs(params.exchange);
    gpu::sort_share(kTeam, sort, index, count, *reinterpret_cast<gpu::SortMemory*>(stage));
  } else if (phase == Phase::pull) {
    pull_share(params.exchange, tile, index * kWarps + warp, count * kWarps);
  } else if (phase == Phase::sum) {
    for (int piece = index * kWarps + warp; piece < params.combine.pieces(); piece += count * kWarps)
      gpu::combine_piece(params.combine, piece);
  } else if (phase == Phase::gather) {
    gather_share(kTeam, params.exchange, index, count);
  }
}

// Several tiles make up the 128 outputs that share an FP8 scale. The last of them to finish quantises for
// all. Returns whether this one did.
template <class L>
__device__ __forceinline__ bool requantize(const LayerParams& params, typename L::Memory& memory, Phase phase,
                                           const gpu::Tile& tile) {
  constexpr ConsumerTeam<L::kConsumerThreads> kTeam{};
  const hopper::GemmParams& gemm_params = params.gemms[gemm_of(phase)];
  const int tiles_in_part = kScaleBlock / L::Own::outputs(gemm_params.gemm);
  const int part = tile.row_tile / tiles_in_part;
  if (kTeam.rank() == 0) {
    const int token_tile = params.tasks.raised_by(phase, tile.token_tile) - kPhases;
    const uint32_t last = ::min(tiles_in_part, gemm_params.schedule.row_tiles - part * tiles_in_part) - 1;
    const uint32_t earlier = ptx::wrapping_increment_acq_rel(
        params.counters + params.layout.first_arrival() + int64_t{token_tile} * params.inner_groups + part,
        last);
    memory.arrived_last = earlier == last;
  }
  kTeam.sync();
  if (!memory.arrived_last) return false;

  for (int first = 0; first < tile.tokens; first += kTeam.size() / gpu::kQuantizeLanes) {
    const int token = first + kTeam.rank() / gpu::kQuantizeLanes;
    gpu::quantize_at(params.requantize[phase == Phase::up], tile.first_token + token, part,
                     token < tile.tokens);
  }
  kTeam.sync();
  return true;
}

template <class L>
__device__ __forceinline__ void consume_tasks(const LayerParams& params, typename L::Memory& memory,
                                              hopper::ThreadCoords coords) {
  constexpr ConsumerTeam<L::kConsumerThreads> kTeam{};
  launch_dependents(params);  // only now that the launch before has finished: the next one has its counters
  for (hopper::Cursor<L::Shared::kStages> cursor;;) {
    memory.full[cursor.stage].wait(cursor.parity);
    Task task = memory.tasks[cursor.stage];
    task.tile.tokens = hopper::uniform(task.tile.tokens);
    const auto phase = static_cast<Phase>(hopper::uniform(task.phase));
    if (phase == Phase::done) return;
    if (gemm_of(phase) < 0) {
      do_non_gemm_task<L>(params, phase, task.tile, memory.stages[cursor.stage]);
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // TMA writes this stage next
      memory.release(cursor.stage, coords.lane);
      cursor.advance();
      if (phase == params.tasks.last()) continue;
    } else {
      const hopper::GemmParams& gemm_params = params.gemms[gemm_of(phase)];
      L::with_config(gemm_params.gemm,
                     [&]<class C> { hopper::run_tile<C>(gemm_params, memory, cursor, coords, task.tile); });
    }
    // Every consumer's stores must come before the release that raises the signal.
    kTeam.sync();
    if (phase == Phase::down && params.tasks.across_ranks()) {
      send_back<typename L::Own>(kTeam, params.exchange, task.tile);
      kTeam.sync();
    }
    if constexpr (L::Own::kFp8Tokens) {
      const bool first_gemm = phase == Phase::shared_up || phase == Phase::up;
      if (first_gemm && params.requantize[phase == Phase::up].rows > 0 &&
          !requantize<L>(params, memory, phase, task.tile))
        continue;
    }
    if (kTeam.rank() == 0) ptx::increment_release(params.counters + task.raises);
  }
}

}  // namespace expertly::mega
