// The end of a product: scale, bias, activation and store.
#pragma once

#include <cuda/std/utility>

#include "backends/cuda/expand.cuh"
#include "backends/hopper/dense/block.cuh"
#include "backends/hopper/staging.cuh"

namespace expertly::hopper::dense {

// One row of each half of a strip, for kTokens neighbouring tokens.
template <int kTokens>
class Outputs {
 public:
  // It reads only weights. Any of the strip, the rows and the tokens may lie outside the block's.
  __device__ Outputs(const Block& block, int strip, int row, int token) {
    const gpu::Gemm& gemm = block.problem.gemm;
    const int output = block.first_output(strip) + row;
    const int tokens = strip < block.share.strips ? ::min(::max(block.tokens - token, 0), kTokens) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = output + (block.gated() ? 0 : 8 * half);
      if (gemm.has_affines())
        affines_[half] = gpu::RowAffine::stored(gemm.weights, 0, block.gated() ? half : 0, own);
      if (own < gemm.weights.rows && !(block.gated() && half))
        wanted_ |= ((1 << tokens) - 1) << half * kTokens;
    }
    wanted_ = ptx::opaque(wanted_);
    index_ = ptx::opaque((block.first_token + token) * static_cast<uint32_t>(gemm.y.stride) + output +
                         block.head * (gemm.y.expert_stride - 16 * block.problem.head_strips.size()));
  }

  // sums[half * kTokens + token]
  __device__ __forceinline__ void store(const gpu::Gemm& gemm, float (&sums)[2 * kTokens]) const {
    const float factor = gemm.scale * gpu::expansion_factor(gemm.weights.format);
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) affines_[i / kTokens].times(factor).apply(sums[i]);
    if (gemm.activation.kind != Activation::Kind::identity) [[unlikely]] {
      // The tokens take turns in the first place, so that there is one copy of the code.
#pragma unroll 1
      for (int token = 0; token < kTokens; ++token) {
        with_activation(gemm.activation,
                        [&](const auto& activate) { activate_pair(activate, sums[0], sums[kTokens]); });
        if constexpr (kTokens == 2) {
          cuda::std::swap(sums[0], sums[1]);
          cuda::std::swap(sums[2], sums[3]);
        }
      }
    }
    const bool wide = gemm.y.dtype == DType::f32;
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      const int half = i / kTokens, token = i % kTokens;
      const uint32_t at = index_ + token * static_cast<uint32_t>(gemm.y.stride) + 8 * half;
      const bool wanted = wanted_ >> i & 1;
      ptx::store_if(wanted & wide, static_cast<float*>(gemm.y.data) + at, sums[i]);
      ptx::store_if(wanted & !wide, static_cast<uint16_t*>(gemm.y.data) + at,
                    __bfloat16_as_ushort(__float2bfloat16(sums[i])));
    }
  }

 private:
  gpu::RowAffine affines_[2] = {{1, -0.0F}, {1, -0.0F}};
  uint32_t wanted_ = 0;  // a bit for each of the sums
  uint32_t index_;
};

}  // namespace expertly::hopper::dense
