// How a tile reaches shared memory: weights by TMA, and tokens by TMA or, to gather them, by cp.async.
//
// A stage can last under 500 cycles, and each warp here runs its instructions one after another. So all
// that a tile's stages share is worked out once, and kept in registers.
#pragma once

#include "backends/hopper/pipeline.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper {

using gpu::kept;

__device__ __forceinline__ uint32_t loader_thread() { return threadIdx.x % kGroupThreads; }

// One tile's weights. A single thread asks for them.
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

  __device__ __forceinline__ void operator()(uint32_t shared, int step, int stage) const {
    const uint32_t full = shared + offsetof(Shared, full) + stage * sizeof(Barrier);
    const uint32_t to = shared + stage * Shared::kStageBytes + C::kTokenBytes;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full), "n"(C::kWeightBytes)
                 : "memory");
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1, {%2, %3, 0, %4, %5}], [%6], %7;" ::"r"(to + box * (C::kWeightBytes / kBoxes)),
          "l"(&params_.map), "r"((step * C::kBlocks + box) * mapped_block_size(C::kFormat)), "r"(row_),
          "r"(strip_), "r"(expert_), "r"(full), "l"(params_.cache_policy)
          : "memory");
    }
  }

  __device__ __forceinline__ void into_cache(int step) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, 0, %3, %4}];" ::"l"(&params_.map),
          "r"((step * C::kBlocks + box) * mapped_block_size(C::kFormat)), "r"(row_), "r"(strip_), "r"(expert_)
          : "memory");
    }
  }

 private:
  using Shared = typename C::Shared;
  static constexpr int kBoxes = C::kFourBit ? 1 : C::kBlocks;

  const GemmParams& params_;
  uint32_t expert_, row_, strip_;
};

// One tile's tokens, if they lie side by side. A single thread asks for them.
template <class C>
__device__ __forceinline__ void fetch_mapped_tokens(const GemmParams& params, const gpu::Tile& tile,
                                                    uint32_t shared, int step, int stage) {
  constexpr int kBoxes = ceil_div(C::kTokens, kBoxTokens);
  const uint32_t full = shared + offsetof(typename C::Shared, full) + stage * sizeof(Barrier);
  const int boxes = ceil_div(tile.tokens, kBoxTokens);
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(full),
               "r"(boxes * C::kBlocks * kBoxTokens * kBlockBytes)
               : "memory");
#pragma unroll
  for (int i = 0; i < C::kBlocks * kBoxes; ++i) {
    const int block = i / kBoxes;
    const int box = i % kBoxes;
    if (box >= boxes) continue;
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
        "[%4];" ::"r"(shared + stage * C::Shared::kStageBytes + i * kBoxTokens * kBlockBytes),
        "l"(&params.token_map), "r"((step * C::kBlocks + block) * kBlockBytes),
        "r"(tile.first_token + box * kBoxTokens), "r"(full)
        : "memory");
  }
}

// One tile's tokens. Eight threads share a token's 128 bytes. Rows of the stage past the tile's tokens
// keep what they held: they feed only sums that nobody stores.
template <class C>
class TokenFetch {
 public:
  __device__ __forceinline__ TokenFetch(const GemmParams& params, const gpu::Tile& tile) {
    const gpu::Gemm::Input& x = params.gemm.x;
    const uint32_t token = loader_thread() / kLanes;
    const uint32_t lane = loader_thread() % kLanes;
    const auto stride = static_cast<uint32_t>(x.stride / kElementsIn16);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) offsets_[i] = x.row_of(tile, i * kTokensAtOnce + token) * stride;
    from_ = kept(static_cast<const uint4*>(x.data) + tile.expert * x.step / kElementsIn16 + lane);
    to_ = kept(token * kBlockBytes + (lane ^ token % 8) * 16);
    own_tokens_ = kept((tile.tokens + kTokensAtOnce - 1 - token) / kTokensAtOnce);
    own_blocks_ = kept((params.gemm.weights.cols / kElementsIn16 + kLanes - 1 - lane) / kLanes);
  }

  __device__ __forceinline__ void operator()(uint32_t shared, int step, int stage) const {
    const uint4* first = from_ + step * C::kBlocks * kLanes;
    const int blocks_left = static_cast<int>(own_blocks_) - step * C::kBlocks;
    const uint32_t to = shared + to_ + stage * C::Shared::kStageBytes;
#pragma unroll
    for (int own = 0; own < kOwnTokens; ++own) {
      const uint4* from;
      asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(from) : "r"(offsets_[own]), "l"(first));
#pragma unroll
      for (int i = 0; i < C::kBlocks; ++i) {
        // Past the last column, nothing is read and zeros are written.
        asm volatile(
            "{ .reg .pred wanted, outside; setp.gt.u32 wanted, %2, %3; setp.le.s32 outside, %4, %5;"
            "@wanted cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(
                to + (i * C::kTokens + own * kTokensAtOnce) * kBlockBytes),
            "l"(from + i * kLanes), "r"(own_tokens_), "r"(own), "r"(blocks_left), "r"(i)
            : "memory");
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
    const int block = loader_thread() / C::kTokens;
    const int token = loader_thread() % C::kTokens;
    const gpu::Gemm::Input& x = params.gemm.x;
    return {x.scales + x.row_of(tile, token) * params.blocks + block,
            offsetof(Shared, token_scales) + sizeof(float) * (block * C::kTokens + C::scale_place(token)),
            block < C::kBlocks && token < tile.tokens, block};
  }

  __device__ __forceinline__ static ScaleFetch of_weights(const GemmParams& params, const gpu::Tile& tile) {
    const Weights& weights = params.gemm.weights;
    const int index = kGroupThreads - 1 - loader_thread();  // the last warp has the least other work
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

  __device__ __forceinline__ void operator()(const GemmParams& params, uint32_t stage_start, int step) const {
    const bool inside = C::kBlocks == 1 || step * C::kBlocks + block_ < params.blocks;
    if (to_ != 0) gpu::copy4_async(stage_start + to_, from_ + (inside ? step * C::kBlocks : -block_), inside);
  }

 private:
  using Shared = typename C::Shared;

  __device__ ScaleFetch(const float* from, size_t to, bool wanted, int block)
      : from_(kept(from)), to_(kept(wanted ? static_cast<uint32_t>(to) : 0)), block_(block) {}

  const float* from_;
  uint32_t to_;
  int block_;
};

}  // namespace expertly::hopper
