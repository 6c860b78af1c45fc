// The grouped GEMM: persistent thread blocks, each with one warpgroup that loads and one or two that
// multiply. A dense layer is the case of one expert.
#include "backends/hopper/gemm.h"

#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/loader.cuh"
#include "backends/hopper/multiply.cuh"
#include "backends/hopper/wide.cuh"

namespace expertly::hopper {
namespace {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResidents)
    gemm_kernel(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(1024) uint8_t gemm_memory[];
  // The shuffles make these two plain uniform registers, which the compiler then does not derive again.
  auto& shared = *static_cast<typename C::Shared*>(
      __cvta_shared_to_generic(__shfl_sync(gpu::kAllLanes, gpu::shared_address(gemm_memory), 0)));
  const int warp = __shfl_sync(gpu::kAllLanes, static_cast<int>(threadIdx.x) / 32, 0);

  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&params.map) : "memory");
    for (int stage = 0; stage < C::kStages; ++stage) {
      shared.full[stage].init(kGroupThreads + 1);
      shared.empty[stage].init(4 * C::kGroups);
    }
    cuda::ptx::fence_proxy_async();
  }
  // These stay for the formats that have no block scales.
  if (C::kFp8 && threadIdx.x < sizeof shared.weight_scales / sizeof(float2))
    shared.weight_scales[0][0][threadIdx.x] = {1, 1};
  __syncthreads();
  // Admitting the successor only after the routing is what lets the second product read it early.
  if (params.schedule.routed.given() && !params.gemm.routed_earlier) gpu::await_predecessors();
  gpu::admit_successor();

  if (warp >= 4 * C::kGroups) {
    if constexpr (C::kMovesRegisters)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(C::kLoaderRegisters));
    load_tiles<C>(params, shared, warp == 4 * C::kGroups);
  } else {
    if constexpr (C::kMovesRegisters)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(C::kMultiplierRegisters));
    const Seat seat{warp / 4, warp % 4, static_cast<int>(threadIdx.x) % 32};
    Cursor<C::kStages> cursor;
    if (C::kWide && seat.group == 1) TensorTurns::pass(seat);
    gpu::await_predecessors();
    while (true) {
      shared.full[cursor.stage].wait(cursor.parity);
      gpu::Tile tile = shared.tiles[cursor.stage];
      tile.tokens = __shfl_sync(gpu::kAllLanes, tile.tokens, 0);
      if (tile.tokens == 0) break;
      if constexpr (C::kWide) {
        run_wide_tile<C>(params, shared, cursor, seat, tile);
      } else {
        float sums[C::kTokens / 2] = {};
        multiply_tile<C>(params, shared, cursor, seat, tile.tokens, sums);
        finish_tile<C>(params.gemm, tile, seat, shared, sums);
      }
    }
    if (C::kWide && seat.group == 0) TensorTurns::take(seat);  // the turn that nobody needed
  }
}

constexpr int kLongTileSteps = 20;

// The L2 policies that createpolicy would make, as constants.
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

template <class C>
void launch_as(const gpu::Gemm& gemm, int tile_tokens, Stream stream) {
  const Weights& weights = gemm.weights;
  const gpu::Schedule schedule{gemm.routed,     gemm.tokens,
                               weights.experts, ceil_div(weights.rows * weights.parts, C::kRows),
                               tile_tokens,     C::kTokenStep};
  const bool routed = gemm.routed.given();
  const int64_t most_tiles = routed ? int64_t{gemm.tokens} * schedule.row_tiles : schedule.tiles();
  const int column_blocks = ceil_div(weights.cols, block_cols(C::kFormat));
  // Routed counts scatter, so they need a margin.
  const bool read_once = gemm.tokens <= (routed ? tile_tokens * weights.experts * 2 / 3 : tile_tokens);
  const GemmParams params{map_weights(weights, C::kShape),
                          gemm,
                          schedule,
                          column_blocks,
                          ceil_div(column_blocks, C::kBlocks),
                          read_once ? kEvictFirst : kEvictNormally};
  const dim3 blocks(lesser<int64_t>(most_tiles, multiprocessor_count() * C::kResidents));
  // An SM reads only about twice its share of HBM. A few long tiles claim over half its shared memory, so
  // that each gets an SM to itself.
  const bool spread = most_tiles <= multiprocessor_count() && params.steps >= kLongTileSteps;
  const size_t shared_bytes = greater<size_t>(sizeof(typename C::Shared), spread ? 115 << 10 : 0);
  gpu::launch(gemm_kernel<C>, {blocks, C::kThreads, shared_bytes}, stream, params);
}

}  // namespace

template <Format kFormat>
void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) {
  switch (static_cast<Form>(tiling.id)) {
    case Form::streaming:
      return launch_as<Config<kFormat, Form::streaming>>(gemm, tiling.tile_tokens, stream);
    case Form::medium: return launch_as<Config<kFormat, Form::medium>>(gemm, tiling.tile_tokens, stream);
    case Form::large: return launch_as<Config<kFormat, Form::large>>(gemm, tiling.tile_tokens, stream);
  }
}

template void launch_gemm<Format::EX_GEMM_FORMAT>(const gpu::Gemm&, const gpu::Tiling&, Stream);

}  // namespace expertly::hopper
