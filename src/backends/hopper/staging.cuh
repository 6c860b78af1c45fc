// Outputs on their way from registers to global memory. They pass through shared memory, 64 tokens by up
// to 64 outputs for each warpgroup, so that they leave in whole rows.
#pragma once

#include "backends/cuda/row_affine.cuh"
#include "backends/hopper/pipeline.cuh"
#include "ops/formulas.h"

namespace expertly::hopper {

template <class C>
class Staging {
 public:
  __device__ Staging(const gpu::Gemm& gemm, const gpu::Tile& tile, Seat seat, typename C::Shared& shared)
      : gemm_(gemm), tile_(tile), seat_(seat), shared_(shared) {}

  __device__ bool possible() const {
    return C::Shared::kStaged && gemm_.y.dtype != DType::f32 &&
           (gemm_.weights.rows | gemm_.y.stride | gemm_.y.step) % 8 == 0;
  }

  __device__ int64_t place(int token, int output) const {
    return (tile_.first_token + token) * gemm_.y.stride + tile_.expert * gemm_.y.step + output;
  }

  // The way out where staging is not possible.
  __device__ __forceinline__ void store_one(int64_t place, float value) const {
    if (gemm_.y.dtype == DType::f32) {
      static_cast<float*>(gemm_.y.data)[place] = value;
    } else {
      static_cast<__nv_bfloat16*>(gemm_.y.data)[place] = __float2bfloat16(value);
    }
  }

  // fill(rows) writes rows[token][output] for this warpgroup's `outputs` outputs, 32 or 64.
  template <class Fill>
  __device__ __forceinline__ void pass(int first_token, int first_output, int outputs,
                                       const Fill& fill) const {
    meet();
    fill(shared_.outputs[seat_.group]);
    meet();
    const int tokens = ::min(tile_.tokens - first_token, kStagedTokens);
    write_bf16(first_token, tokens, first_output, outputs);
  }

 private:
  // Only those meet who read each other's outputs. In the wide tile, a warp has 16 tokens to itself.
  __device__ __forceinline__ void meet() const {
    if constexpr (C::kWide) {
      __syncwarp();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(2 + seat_.group), "n"(kGroupThreads) : "memory");
    }
  }

  __device__ __forceinline__ void write_bf16(int first_token, int tokens, int first_output,
                                             int outputs) const {
    const int thread = 32 * seat_.warp + seat_.lane;
    const int shift = outputs == 64 ? 3 : 2;  // 8 or 4 threads on a token
    const int offset = (thread & ((1 << shift) - 1)) * 8;
    if (first_output + offset >= gemm_.weights.rows) return;
    const int token = C::kWide ? 16 * seat_.warp + seat_.lane / 8 : thread >> shift;
    const int apart = C::kWide ? 4 : kGroupThreads >> shift;
    uint4 pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pieces[i] = *reinterpret_cast<const uint4*>(
          &shared_.outputs[seat_.group][(token + i * apart) % kStagedTokens][offset]);
    }
    bf16* to = static_cast<bf16*>(gemm_.y.data) + place(first_token + token, first_output + offset);
#pragma unroll
    for (int i = 0; i < 4; ++i, to += apart * gemm_.y.stride)
      gpu::store16(to, pieces[i], token + i * apart < tokens);
  }

  const gpu::Gemm& gemm_;
  gpu::Tile tile_;
  Seat seat_;
  typename C::Shared& shared_;
};

// Four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 name the rows of the i-th.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(bf16* row, const uint32_t (&words)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     gpu::shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(gpu::shared_address(row)),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
}

// The i-th matrix is from sums[i * apart] and the next.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(bf16* row, const float* sums, int apart) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = gpu::pack_bf16(sums[i * apart], sums[i * apart + 1]);
  store_matrices<kTransposed>(row, words);
}

// Two sums 8 weight rows apart: gate and up, whose result replaces the first, or two outputs.
template <class Activate>
__device__ __forceinline__ void activate_pair(const Activate& activate, float& first, float& second) {
  if constexpr (kTakesGate<Activate>) {
    first = activate(first, second);
  } else {
    first = activate(first);
    second = activate(second);
  }
}

}  // namespace expertly::hopper
