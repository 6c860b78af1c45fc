// How a tile reaches shared memory: weights by TMA, and tokens by TMA or, to gather them, by cp.async.
//
// A stage can last under 500 cycles, and each warp here runs its instructions one after another. So all
// that a tile's stages share is worked out once, and kept in registers.
#pragma once

#include "backends/hopper/pipeline.cuh"
#include "backends/hopper/tensor_maps.h"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/sync.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {

__device__ __forceinline__ uint32_t producer_thread() { return threadIdx.x % kGroupThreads; }

// Loads one tile's weights by TMA. A single thread asks for them.
template <class C>
class WeightFetch {
 public:
  __device__ WeightFetch(const GemmParams& params, const gpu::Tile& tile)
      : params_(params), expert_(tile.expert) {
    const uint32_t row = C::first_output(params.gemm, tile);
    const bool by_strips = mapped_by_strips(params.gemm.weights);
    row_ = by_strips ? 0 : row;
    strip_ = by_strips ? row / Atom::kRows : 0;
  }

  __device__ __forceinline__ void operator()(uint32_t shared, int k_tile, int stage) const {
    const uint32_t full = shared + offsetof(Shared, full) + stage * sizeof(Barrier);
    const uint32_t to = shared + stage * Shared::kStageBytes + C::kTokenBytes;
    ptx::mbarrier_arrive_expect_tx(full, C::kWeightBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      ptx::tma_load_5d(to + box * (C::kWeightBytes / kBoxes), params_.map, column(k_tile, box), row_, 0,
                       strip_, expert_, full, params_.cache_policy);
    }
  }

  __device__ __forceinline__ void into_cache(int k_tile) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      ptx::tma_prefetch_5d(params_.map, column(k_tile, box), row_, 0, strip_, expert_);
    }
  }

 private:
  using Shared = typename C::Shared;
  static constexpr int kBoxes = C::kFourBit ? 1 : C::kBlocks;

  __device__ __forceinline__ static int column(int k_tile, int box) {
    return (k_tile * C::kBlocks + box) * mapped_block_size(C::kFormat);
  }

  const GemmParams& params_;
  uint32_t expert_, row_, strip_;
};

// Loads one tile's tokens by TMA, if they lie side by side. A single thread asks for them.
template <class C>
__device__ __forceinline__ void fetch_mapped_tokens(const GemmParams& params, const gpu::Tile& tile,
                                                    uint32_t shared, int k_tile, int stage) {
  constexpr int kBoxes = ceil_div(C::kTokens, kBoxTokens);
  const uint32_t full = shared + offsetof(typename C::Shared, full) + stage * sizeof(Barrier);
  const int boxes = ceil_div(tile.tokens, kBoxTokens);
  ptx::mbarrier_expect_tx(full, boxes * C::kBlocks * kBoxTokens * kBlockBytes);
#pragma unroll
  for (int i = 0; i < C::kBlocks * kBoxes; ++i) {
    const int block = i / kBoxes;
    const int box = i % kBoxes;
    if (box >= boxes) continue;
    ptx::tma_load_2d(shared + stage * C::Shared::kStageBytes + i * kBoxTokens * kBlockBytes, params.token_map,
                     (k_tile * C::kBlocks + block) * kBlockBytes, tile.first_token + box * kBoxTokens, full);
  }
}

// Gathers one tile's tokens by cp.async. Eight threads share a token's 128 bytes. Rows of the stage past the
// tile's tokens keep what they held: they feed only sums that nobody stores.
template <class C>
class TokenFetch {
 public:
  __device__ __forceinline__ TokenFetch(const GemmParams& params, const gpu::Tile& tile) {
    const gpu::Gemm::Input& x = params.gemm.x;
    const uint32_t token = producer_thread() / kLanes;
    const uint32_t lane = producer_thread() % kLanes;
    const auto stride = static_cast<uint32_t>(x.stride / kElementsIn16);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) offsets_[i] = x.row_of(tile, i * kTokensAtOnce + token) * stride;
    from_ =
        ptx::opaque(static_cast<const uint4*>(x.data) + tile.expert * x.expert_stride / kElementsIn16 + lane);
    to_ = ptx::opaque(token * kBlockBytes + (lane ^ token % 8) * 16);
    own_tokens_ = ptx::opaque((tile.tokens + kTokensAtOnce - 1 - token) / kTokensAtOnce);
    own_blocks_ = ptx::opaque((params.gemm.weights.cols / kElementsIn16 + kLanes - 1 - lane) / kLanes);
  }

  __device__ __forceinline__ void operator()(uint32_t shared, int k_tile, int stage) const {
    const uint4* first = from_ + k_tile * C::kBlocks * kLanes;
    const int blocks_left = static_cast<int>(own_blocks_) - k_tile * C::kBlocks;
    const uint32_t to = shared + to_ + stage * C::Shared::kStageBytes;
#pragma unroll
    for (int own = 0; own < kOwnTokens; ++own) {
      const uint4* from = ptx::offset_by(first, offsets_[own]);
#pragma unroll
      for (int i = 0; i < C::kBlocks; ++i) {
        ptx::cp_async16_within(to + (i * C::kTokens + own * kTokensAtOnce) * kBlockBytes, from + i * kLanes,
                               own, own_tokens_, i, blocks_left);
      }
    }
  }

 private:
  static constexpr uint32_t kLanes = kBlockBytes / 16;
  static constexpr uint32_t kTokensAtOnce = kGroupThreads / kLanes;
  static constexpr int kOwnTokens = C::kTokens / kTokensAtOnce;
  static constexpr int kElementsIn16 = C::kFp8Tokens ? 16 : 8;

  uint32_t offsets_[kOwnTokens];  // in units of 16 bytes, which reaches 64 GiB
  const uint4* from_;
  uint32_t to_, own_tokens_, own_blocks_;
};

// One FP8 scale that this thread copies in each stage, if it has one.
template <class C>
class ScaleFetch {
 public:
  __device__ __forceinline__ static ScaleFetch of_tokens(const GemmParams& params, const gpu::Tile& tile) {
    static_assert(C::kTokens * C::kBlocks <= kGroupThreads);
    const int block = producer_thread() / C::kTokens;
    const int token = producer_thread() % C::kTokens;
    const gpu::Gemm::Input& x = params.gemm.x;
    return {x.scales + x.row_of(tile, token) * params.blocks + block,
            offsetof(Shared, token_scales) + sizeof(float) * (block * C::kTokens + scale_index(token)),
            block < C::kBlocks && token < tile.tokens, block};
  }

  __device__ __forceinline__ static ScaleFetch of_weights(const GemmParams& params, const gpu::Tile& tile) {
    const Weights& weights = params.gemm.weights;
    const int index = kGroupThreads - 1 - producer_thread();  // the last warp has the least other work
    const int group = index / 2 % C::kGroups;
    const int block = index / (2 * C::kGroups);
    const bool gated = weights.parts > 1;
    const int row = C::first_output(params.gemm, tile) + (gated ? 0 : group * C::kRows / C::kGroups);
    const int row_blocks = ceil_div(weights.rows, kScaleBlock);
    const int matrix = tile.expert * weights.parts + (gated ? index % 2 : 0);
    return {weights.scales +
                (matrix * row_blocks + ::min(row / kScaleBlock, row_blocks - 1)) * params.blocks + block,
            offsetof(Shared, weight_scales) + sizeof(float) * index,
            block < C::kBlocks && has_block_scales(weights.format), block};
  }

  __device__ __forceinline__ void operator()(const GemmParams& params, uint32_t stage_start,
                                             int k_tile) const {
    const bool inside = C::kBlocks == 1 || k_tile * C::kBlocks + block_ < params.blocks;
    if (to_ != 0) ptx::cp_async4(stage_start + to_, from_ + (inside ? k_tile * C::kBlocks : -block_), inside);
  }

 private:
  using Shared = typename C::Shared;

  __device__ ScaleFetch(const float* from, size_t to, bool wanted, int block)
      : from_(ptx::opaque(from)), to_(ptx::opaque(wanted ? static_cast<uint32_t>(to) : 0)), block_(block) {}

  const float* from_;
  uint32_t to_;
  int block_;
};

}  // namespace expertly::hopper
