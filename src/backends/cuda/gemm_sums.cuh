// A warp's share of the portable GEMM's arithmetic.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/cuda/gemm_stage.cuh"
#include "backends/cuda/mma_fp8.cuh"
#include "backends/ptx/mma.cuh"

namespace expertly::portable {

template <class C>
class WarpSums {
 public:
  __device__ __forceinline__ void add(const typename C::Shared& shared, int stage, int tokens,
                                      bool block_scales) {
    const uint32_t own_token = ptx::shared_address(shared.stages[stage].tokens) + own_token_;
    TokenFragments x[2];  // loaded a turn ahead
    const auto load_turn = [&](int turn) {
      const int row = turn % C::kBlocks * C::kTokens + turn / C::kBlocks * kColumnTokens;
      load(x[turn % 2][0], own_token, row, 0);
      load(x[turn % 2][1], own_token, row, 4);
    };
    load_turn(0);
    Fragments weights;
    load_weights(shared.stages[stage], weights);
    float2 weight_scales[C::kBlocks];
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block)
      weight_scales[block] = C::kFp8 && block_scales ? shared.scales[stage].weights[block] : float2{1, 1};
#pragma unroll
    for (int turn = 0; turn < kColumns * C::kBlocks; ++turn) {
      const int column = turn / C::kBlocks;
      const int block = turn % C::kBlocks;
      const int done = column * kColumnTokens;
      if (turn > 0 && block == 0 && done % C::kTokenMultiple == 0 && done >= tokens) break;
      if (turn + 1 < kColumns * C::kBlocks) load_turn(turn + 1);
      if constexpr (C::kFp8) {
        float partial[kPairs][4] = {};
        multiply(weights[block], x[turn % 2], partial);
        add_scaled(partial, shared.scales[stage].tokens[block], weight_scales[block], column);
      } else {
        multiply(weights[block], x[turn % 2], sums_[column]);
      }
    }
  }

  __device__ __forceinline__ void store(typename C::Sums& to, int tokens) const {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (first_token(column) >= tokens) break;
#pragma unroll
      for (int i = 0; i < 4 * kPairs; ++i)
        to[first_token(column) + lane() % 4 * 2 + i % 2][first_row() + i / 2 * 8 + lane() / 4] =
            sums_[column][i / 4][i % 4];
    }
  }

 private:
  static constexpr int kRowWarps = kWarps / C::kTokenWarps;
  static constexpr int kPairs = C::kRows / kRowWarps / 16;          // pairs of 8-row strips in a warp
  static constexpr int kColumns = C::kTokens / C::kTokenWarps / 8;  // columns of 8 tokens in a warp
  static constexpr int kColumnTokens = 8 * C::kTokenWarps;          // in one column of all the warps

  using TokenFragments = uint32_t[2][4];
  using Fragments = uint32_t[C::kBlocks][kPairs][4][4];

  __device__ static uint32_t lane() { return threadIdx.x % 32; }
  __device__ static int first_row() { return static_cast<int>(threadIdx.x / 32 % kRowWarps * 16 * kPairs); }

  // Warps take columns in turn, so that they share a tile that is not full.
  __device__ static int first_token(int column) {
    const int warp = C::kTokenWarps > 1 ? static_cast<int>(threadIdx.x / 32 / kRowWarps) : 0;
    return 8 * (column * C::kTokenWarps + warp);
  }

  // Loads fragments from so many rows and 16-byte pieces past a lane's own.
  __device__ __forceinline__ static void load(uint32_t (&to)[4], uint32_t own, int rows, int pieces) {
    ptx::ldmatrix(to, __cvta_shared_to_generic((own ^ 16 * pieces) + rows * kBlockBytes));
  }

  __device__ __forceinline__ void load_weights(const typename C::Stage& stage, Fragments& to) const {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if constexpr (C::kFourBit) {
        gpu::expand_blocks<C::kFormat, C::kBlocks>(
            stage.weights[first_row() / Atom::kRows + 2 * pair], C::kStripBytes, lane(),
            [&](int block, const auto& fragments) {
#pragma unroll
              for (int i = 0; i < 16; ++i) to[block][pair][i / 4][i % 4] = fragments[i / 4][i % 4];
            });
      } else {
#pragma unroll
        for (int i = 0; i < 4 * C::kBlocks; ++i)
          load(to[i / 4][pair][i % 4], ptx::shared_address(stage.weights) + own_row_,
               i / 4 * C::kRows + 16 * pair, i % 4 * 2);
      }
    }
  }

  __device__ __forceinline__ static void multiply(const uint32_t (&weights)[kPairs][4][4],
                                                  const TokenFragments& x, float (&sums)[kPairs][4]) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint32_t* own = x[k / 2] + k % 2 * 2;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if constexpr (C::kFp8) {
          mma_fp8(sums[pair], weights[pair][k], own[0], own[1]);
        } else {
          ptx::mma_bf16(sums[pair], weights[pair][k], own[0], own[1]);
        }
      }
    }
  }

  // Each block of 128 FP8 columns has its own scales, so it is summed apart and then added in float32.
  __device__ __forceinline__ void add_scaled(const float (&partial)[kPairs][4], const float* token_scales,
                                             float2 weights, int column) {
    const float2 tokens = reinterpret_cast<const float2*>(token_scales + first_token(column))[lane() % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float weight = kFp8Factor * (i / 2 ? weights.y : weights.x);
      const float scale = weight * (i % 2 ? tokens.y : tokens.x);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair)
        sums_[column][pair][i] = fmaf(partial[pair][i], scale, sums_[column][pair][i]);
    }
  }

  uint32_t own_row_ = ptx::opaque(Block<C::kRows>::offset(first_row() + lane() % 16, lane() / 16));
  uint32_t own_token_ = ptx::opaque(Block<C::kTokens>::offset(first_token(0) + lane() % 8, lane() / 8));
  float sums_[kColumns][kPairs][4] = {};
};

}  // namespace expertly::portable
