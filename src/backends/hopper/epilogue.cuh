// What happens to a tile's sums: row scales, bias, activation, and the transposition to [token, output].
#pragma once

#include "backends/cuda/quantize.cuh"
#include "backends/hopper/multiply.cuh"
#include "ops/formulas.h"

namespace expertly::hopper {

template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const gpu::Gemm& gemm, const gpu::Tile& tile, Seat seat)
      : gemm_(gemm), tile_(tile), seat_(seat), gated_(gemm.weights.parts > 1) {}

  __device__ __forceinline__ void finish(typename C::Shared& shared, typename C::Sums& sums) const {
    scale_rows(sums);
    activate(sums);
    if constexpr (C::kStaged) {
      const gpu::Gemm::Output& y = gemm_.y;
      const bool aligned = (gemm_.weights.rows | y.stride | y.step) % 8 == 0;
      if (y.dtype != DType::f32 && aligned) return store_staged(shared, sums);
    }
    store_directly(sums);
  }

 private:
  static constexpr int kColumnGroups = C::kTokens / 8;

  // A warp's 16 rows are 16 outputs, or the gate and up rows of 8.
  __device__ int warp_outputs() const { return gated_ ? 8 : 16; }
  __device__ int group_outputs() const { return 4 * C::kPasses * warp_outputs(); }
  __device__ int group_start() const { return C::first_output(gemm_, tile_) + seat_.group * group_outputs(); }
  __device__ int warp_offset(int pass) const { return (4 * pass + seat_.warp) * warp_outputs(); }
  __device__ int own_output(int pass, int half) const {
    return group_start() + warp_offset(pass) + seat_.lane / 4 + (gated_ ? 0 : 8 * half);
  }
  __device__ int64_t place(int token, int output) const {
    return (tile_.first_token + token) * gemm_.y.stride + tile_.expert * gemm_.y.step + output;
  }

  __device__ __forceinline__ void scale_rows(typename C::Sums& sums) const {
    const Weights& weights = gemm_.weights;
    if (!has_row_scales(weights.format) && !weights.bias && gemm_.scale == 1) return;
#pragma unroll
    for (int i = 0; i < 2 * C::kPasses; ++i) {
      const int pass = i / 2;
      const int half = i % 2;
      const int matrix = tile_.expert * weights.parts + (gated_ ? half : 0);
      const int row = matrix * weights.rows + min(own_output(pass, half), weights.rows - 1);
      const float scale = gemm_.scale * gpu::expansion_factor(C::kFormat) *
                          (has_row_scales(weights.format) ? weights.scales[row] : 1);
      const float bias = weights.bias ? weights.bias[row] : 0;
#pragma unroll
      for (int j = 0; j < 2 * kColumnGroups; ++j) {
        float& sum = sums[pass][j / 2 * 4 + 2 * half + j % 2];
        sum = fmaf(sum, scale, bias);
      }
    }
  }

  // A gated result replaces the gate's sum.
  __device__ __forceinline__ void activate(typename C::Sums& sums) const {
    const Activation& activation = gemm_.activation;
    if (activation.kind == Activation::Kind::identity) return;
    with_activation(activation, [&](const auto& apply) {
#pragma unroll
      for (int j = 0; j < kColumnGroups; ++j) {
        if (j % 4 == 0 && 8 * j >= tile_.tokens) break;
#pragma unroll
        for (int i = 0; i < 2 * C::kPasses; ++i) {
          float& upper = sums[i / 2][4 * j + i % 2];
          float& lower = sums[i / 2][4 * j + i % 2 + 2];
          if (activation.kind == Activation::Kind::relu2) {
            upper = apply(0, upper);
            lower = apply(0, lower);
          } else {
            upper = apply(upper, lower);
          }
        }
      }
    });
  }

  __device__ __forceinline__ void store_directly(const typename C::Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kPasses; ++i) {
      const int pass = i / 2;
      const int half = i % 2;
      if ((gated_ && half == 1) || own_output(pass, half) >= gemm_.weights.rows) continue;
      const int first = 2 * (seat_.lane % 4);
      int64_t at = place(first, own_output(pass, half));
#pragma unroll
      for (int j = 0; j < 2 * kColumnGroups; ++j) {
        if (first + j / 2 * 8 + j % 2 >= tile_.tokens) break;
        const float sum = sums[pass][j / 2 * 4 + 2 * half + j % 2];
        if (gemm_.y.dtype == DType::f32) {
          static_cast<float*>(gemm_.y.data)[at] = sum;
        } else {
          static_cast<__nv_bfloat16*>(gemm_.y.data)[at] = __float2bfloat16(sum);
        }
        at += gemm_.y.stride * (j % 2 ? 7 : 1);
      }
    }
  }

  // Requantising needs both warpgroups' outputs; otherwise each goes at its own pace.
  __device__ bool requantizes() const { return C::kFp8 && C::kPasses == 2 && gemm_.y.dtype == DType::e4m3; }

  __device__ __forceinline__ void meet() const {
    if (requantizes()) {
      asm volatile("bar.sync 1, %0;" ::"n"(2 * kGroupThreads) : "memory");
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"(2 + seat_.group), "n"(kGroupThreads) : "memory");
    }
  }

  __device__ __forceinline__ void store_staged(typename C::Shared& shared,
                                               const typename C::Sums& sums) const {
#pragma unroll
    for (int first = 0; first < C::kTokens; first += C::kChunk) {
      if (first >= tile_.tokens) break;
      meet();
#pragma unroll
      for (int pass = 0; pass < C::kPasses; ++pass) {
#pragma unroll
        for (int token = 0; token < C::kChunk; token += 32) {
          const float* four_groups = sums[pass] + (first + token) / 2;
          bf16* row = &shared.outputs[seat_.group][token + seat_.lane][warp_offset(pass)];
          store_transposed(row, four_groups);
          if (!gated_) store_transposed(row + 8, four_groups + 2);
        }
      }
      meet();
      const int tokens = min(tile_.tokens - first, C::kChunk);
      if (requantizes()) {
        write_fp8(shared, first, tokens);
      } else {
        write_bf16(shared, first, tokens);
      }
    }
  }

  // 8 outputs by 32 tokens. Lane t names where token t's 8 outputs go.
  __device__ __forceinline__ static void store_transposed(bf16* row, const float* sums) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     gpu::shared_address(row)),
                 "r"(gpu::pack_bf16(sums[0], sums[1])), "r"(gpu::pack_bf16(sums[4], sums[5])),
                 "r"(gpu::pack_bf16(sums[8], sums[9])), "r"(gpu::pack_bf16(sums[12], sums[13]))
                 : "memory");
  }

  __device__ __forceinline__ void write_bf16(const typename C::Shared& shared, int first, int tokens) const {
    const int thread = 32 * seat_.warp + seat_.lane;
    const int lanes = group_outputs() / 8;  // on one token; a power of two
    const int shift = __ffs(lanes) - 1;
    const int offset = (thread & (lanes - 1)) * 8;
    if (group_start() + offset >= gemm_.weights.rows) return;
    bf16* to = static_cast<bf16*>(gemm_.y.data) + place(first, group_start() + offset);
#pragma unroll 2
    for (int token = thread >> shift; token < tokens; token += kGroupThreads >> shift) {
      *reinterpret_cast<uint4*>(to + token * gemm_.y.stride) =
          *reinterpret_cast<const uint4*>(&shared.outputs[seat_.group][token][offset]);
    }
  }

  // The tile's 128 gated outputs are exactly one scale's worth.
  __device__ __forceinline__ void write_fp8(const typename C::Shared& shared, int first, int tokens) const {
    const int token = (kGroupThreads * seat_.group + 32 * seat_.warp + seat_.lane) / gpu::kQuantizeLanes;
    const int offset = seat_.lane % gpu::kQuantizeLanes * 16;
    const int output = C::first_output(gemm_, tile_) + offset;
    const bool valid = token < tokens && output < gemm_.weights.rows;
    const gpu::Quantized result =
        gpu::quantize_group(&shared.outputs[offset / 64][token][offset % 64], valid);
    if (!valid) return;
    *reinterpret_cast<uint4*>(static_cast<uint8_t*>(gemm_.y.data) + place(first + token, output)) =
        result.codes;
    const int64_t row = tile_.first_token + first + token;
    if (offset == 0)
      gemm_.y.scales[row * ceil_div(gemm_.weights.rows, kScaleBlock) + tile_.row_tile] = result.scale;
  }

  const gpu::Gemm& gemm_;
  gpu::Tile tile_;
  Seat seat_;
  bool gated_;
};

}  // namespace expertly::hopper
