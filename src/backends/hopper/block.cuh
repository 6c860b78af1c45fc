// What the GEMM and mega kernels share: a persistent, warp-specialised thread block, with one producer
// warpgroup and one or two consumers.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/multiply.cuh"
#include "backends/hopper/producer.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {

template <class Memory>
__device__ __forceinline__ Memory& block_memory() {
  static_assert(Memory::kBlocksPerSm * (sizeof(Memory) + 1024) <= 228 * 1024);
  extern __shared__ __align__(1024) uint8_t ring_memory[];
  return *static_cast<Memory*>(__cvta_shared_to_generic(uniform(ptx::shared_address(ring_memory))));
}

// Gives each warpgroup its registers, and calls produce(producer) or consume(coords).
template <class Shared, class Produce, class Consume>
__device__ __forceinline__ void take_roles(Shared& shared, const Produce& produce, const Consume& consume) {
  const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
  if (warp >= 4 * Shared::kGroups) {
    if constexpr (Shared::kMovesRegisters) ptx::shrink_registers_to<Shared::kProducerRegisters>();
    Producer<Shared> producer(shared, warp == 4 * Shared::kGroups);
    produce(producer);
  } else {
    if constexpr (Shared::kMovesRegisters) ptx::grow_registers_to<Shared::kConsumerRegisters>();
    const ThreadCoords coords{warp / 4, warp % 4, static_cast<int>(threadIdx.x) % 32};
    gpu::grid_dependency_wait();
    consume(coords);
  }
}

template <class C>
__device__ __forceinline__ void run_tile(const GemmParams& params, typename C::Shared& shared,
                                         Cursor<C::kStages>& cursor, ThreadCoords coords,
                                         const gpu::Tile& tile) {
  float sums[C::kTokens / 2] = {};
  multiply_tile<C>(params, shared, cursor, coords, tile.tokens, sums, [] {});
  finish_tile<C>(params.gemm, tile, coords, shared, sums);
}

template <class C>
GemmParams describe_gemm(const gpu::Gemm& gemm, int tile_tokens) {
  constexpr int64_t kCacheBytes = 30 << 20;  // of Hopper's 50 MB of L2, leaving room for tokens and outputs

  const Weights& weights = gemm.weights;
  const gpu::Schedule schedule{gemm.routed,     gemm.tokens,
                               weights.experts, ceil_div(weights.rows * weights.parts, C::kRows),
                               tile_tokens,     C::kTokenMultiple};
  const int column_blocks = ceil_div(weights.cols, block_cols(C::kFormat));
  // Weights that only one token tile reads need not stay in L2. Routed counts scatter, so they need a margin.
  const bool read_once =
      gemm.tokens <= (gemm.routed.given() ? tile_tokens * weights.experts * 2 / 3 : tile_tokens);
  return {map_weights(weights, C::kRows, C::kBlocks),
          {},
          gemm,
          schedule,
          column_blocks,
          ceil_div(column_blocks, C::kBlocks),
          read_once ? ptx::kEvictFirst : ptx::kEvictNormally,
          false,
          !gemm.routed.given() &&
              weights.bytes_of_rows(weights.rows) * weights.parts * weights.experts <= kCacheBytes};
}

}  // namespace expertly::hopper
