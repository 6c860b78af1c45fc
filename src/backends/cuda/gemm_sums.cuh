// A warp's share of the portable product's arithmetic.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/cuda/gemm_stage.cuh"

namespace expertly::portable {

// 16 rows by 8 tokens by 32 columns of E4M3. The sums are 1 / kFactor of their value.
struct Fp8Product {
#if __CUDA_ARCH__ >= 890
  static constexpr float kFactor = 1;

  __device__ __forceinline__ static void add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
#else
  static constexpr float kFactor = 0x1p16F;

  // Ampere multiplies the odd columns and then the even ones, in F16.
  __device__ __forceinline__ static void add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
#pragma unroll
    for (int shift = 0; shift <= 8; shift += 8) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(widen(a[0] << shift)), "r"(widen(a[1] << shift)), "r"(widen(a[2] << shift)),
            "r"(widen(a[3] << shift)), "r"(with_nans(widen(b0 << shift))),
            "r"(with_nans(widen(b1 << shift))));
    }
  }

  // Bytes 1 and 3 as F16s, at exactly 2^-8 of their value.
  __device__ static uint32_t widen(uint32_t codes) {
    return (codes & 0x80008000) | (codes >> 1 & 0x3F803F80);
  }

  // Only a NaN's seven ones carry into the exponent's top bit. Weights have none.
  __device__ static uint32_t with_nans(uint32_t pair) { return pair | ((pair + 0x00800080) & 0x40004000); }
#endif
};

template <class C>
class WarpSums {
 public:
  __device__ __forceinline__ void add(const typename C::Shared& shared, int stage, int tokens,
                                      bool block_scales) {
    const uint32_t own_token = gpu::shared_address(shared.stages[stage].tokens) + own_token_;
    TokenFragments x[2];  // loaded a turn ahead
    const auto load_turn = [&](int turn) {
      const int row = turn % C::kBlocks * C::kTokens + turn / C::kBlocks * kColumnTokens;
      load(x[turn % 2][0], own_token, row, 0);
      load(x[turn % 2][1], own_token, row, 4);
    };
    load_turn(0);
    Fragments weights;
    load_weights(shared.stages[stage], weights);
#pragma unroll
    for (int turn = 0; turn < kColumns * C::kBlocks; ++turn) {
      const int column = turn / C::kBlocks;
      const int block = turn % C::kBlocks;
      const int done = column * kColumnTokens;
      if (turn > 0 && block == 0 && done % C::kTokenStep == 0 && done >= tokens) break;
      if (turn + 1 < kColumns * C::kBlocks) load_turn(turn + 1);
      if constexpr (C::kFp8) {
        float partial[kPairs][4] = {};
        multiply(weights[block], x[turn % 2], partial);
        add_scaled(partial, shared.scales[stage], block, column, block_scales);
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
  static constexpr int kPairs = C::kRows / kRowWarps / 16;          // of strips
  static constexpr int kColumns = C::kTokens / C::kTokenWarps / 8;  // of 8 tokens
  static constexpr int kColumnTokens = 8 * C::kTokenWarps;          // of all warps

  using TokenFragments = uint32_t[2][4];
  using Fragments = uint32_t[C::kBlocks][kPairs][4][4];

  __device__ static uint32_t lane() { return threadIdx.x % 32; }
  __device__ static int first_row() { return static_cast<int>(threadIdx.x / 32 % kRowWarps * 16 * kPairs); }

  // Warps take columns in turn, so that they share a tile that is not full.
  __device__ static int first_token(int column) {
    const int warp = C::kTokenWarps > 1 ? static_cast<int>(threadIdx.x / 32 / kRowWarps) : 0;
    return 8 * (column * C::kTokenWarps + warp);
  }

  // From so many rows and pieces past a lane's own.
  __device__ __forceinline__ static void load(uint32_t (&to)[4], uint32_t own, int rows, int pieces) {
    gpu::load_matrices(to, __cvta_shared_to_generic((own ^ 16 * pieces) + rows * kBlockBytes));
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
          load(to[i / 4][pair][i % 4], gpu::shared_address(stage.weights) + own_row_,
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
          Fp8Product::add(sums[pair], weights[pair][k], own[0], own[1]);
        } else {
          gpu::mma_16x8x16(sums[pair], weights[pair][k], own[0], own[1]);
        }
      }
    }
  }

  // Each block of 128 FP8 columns has its own scales, so it is summed apart and then added in float32.
  __device__ __forceinline__ void add_scaled(const float (&partial)[kPairs][4],
                                             const typename C::Scales& scales, int block, int column,
                                             bool block_scales) {
    const float2 tokens =
        reinterpret_cast<const float2*>(scales.tokens[block] + first_token(column))[lane() % 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float weight = Fp8Product::kFactor * (block_scales ? scales.weights[block][i / 2] : 1);
      const float scale = weight * (i % 2 ? tokens.y : tokens.x);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair)
        sums_[column][pair][i] = fmaf(partial[pair][i], scale, sums_[column][pair][i]);
    }
  }

  uint32_t own_row_ = kept(Block<C::kRows>::offset(first_row() + lane() % 16, lane() / 16));
  uint32_t own_token_ = kept(Block<C::kTokens>::offset(first_token(0) + lane() % 8, lane() / 8));
  float sums_[kColumns][kPairs][4] = {};
};

}  // namespace expertly::portable
