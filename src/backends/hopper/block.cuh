// What every kernel on the ring shares: a persistent thread block, with one warpgroup that loads and one or
// two that multiply.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/loader.cuh"
#include "backends/hopper/multiply.cuh"
#include "backends/hopper/wide.cuh"

namespace expertly::hopper {

template <class Memory>
__device__ __forceinline__ Memory& block_memory() {
  static_assert(Memory::kResidents * (sizeof(Memory) + 1024) <= 228 * 1024);
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  return *static_cast<Memory*>(__cvta_shared_to_generic(uniform(gpu::shared_address(ring_memory))));
}

// Gives each warpgroup its registers, and calls load(loader) or multiply(seat).
template <class Shared, class Load, class Multiply>
__device__ __forceinline__ void take_roles(Shared& shared, const Load& load, const Multiply& multiply) {
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  if (warp >= 4 * Shared::kGroups) {
    if constexpr (Shared::kMovesRegisters)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shared::kLoaderRegisters));
    Loader<Shared> loader(shared, warp == 4 * Shared::kGroups);
    load(loader);
  } else {
    if constexpr (Shared::kMovesRegisters)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shared::kMultiplierRegisters));
    const Seat seat{warp / 4, warp % 4, static_cast<int>(threadIdx.x) % 32};
    gpu::grid_dependency_wait();
    multiply(seat);
  }
}

template <class C>
__device__ __forceinline__ void run_tile(const GemmParams& params, typename C::Shared& shared,
                                         Cursor<C::kStages>& cursor, Seat seat, const gpu::Tile& tile) {
  if constexpr (C::kWide) {
    run_wide_tile<C>(params, shared, cursor, seat, tile);
  } else {
    float sums[C::kTokens / 2] = {};
    multiply_tile<C>(params, shared, cursor, seat, tile.tokens, sums);
    finish_tile<C>(params.gemm, tile, seat, shared, sums);
  }
}

template <class C>
GemmParams describe_product(const gpu::Gemm& gemm, int tile_tokens) {
  constexpr int64_t kCacheBytes = 30 << 20;

  const Weights& weights = gemm.weights;
  const gpu::Schedule schedule{gemm.routed,     gemm.tokens,
                               weights.experts, ceil_div(weights.rows * weights.parts, C::kRows),
                               tile_tokens,     C::kTokenStep};
  const int column_blocks = ceil_div(weights.cols, block_cols(C::kFormat));
  // Routed counts scatter, so they need a margin.
  const bool read_once =
      gemm.tokens <= (gemm.routed.given() ? tile_tokens * weights.experts * 2 / 3 : tile_tokens);
  return {map_weights(weights, C::kRows, C::kBlocks),
          {},
          gemm,
          schedule,
          column_blocks,
          ceil_div(column_blocks, C::kBlocks),
          read_once ? kEvictFirst : kEvictNormally,
          false,
          !gemm.routed.given() &&
              weights.bytes_of_rows(weights.rows) * weights.parts * weights.experts <= kCacheBytes};
}

}  // namespace expertly::hopper
