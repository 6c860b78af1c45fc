// The epilogue of tiles whose weights are the A operand: row scales, bias, activation, and the transposition
// to [token, output].
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/staging.cuh"

namespace expertly::hopper {

// A warpgroup's outputs of one tile. A warp's 16 rows are 16 outputs, or the gate and up rows of 8. In each
// run of 8 tokens, a thread has two neighbours, in two rows that are 8 apart.
template <class C>
class TileOutputs {
 public:
  // If `gated` is a constant, the code for the other kind is left out.
  __device__ __forceinline__ TileOutputs(const gpu::Gemm& gemm, const gpu::Tile& tile, ThreadCoords coords,
                                         bool gated)
      : gemm_(gemm), tile_(tile), coords_(coords), gated_(gated) {
#pragma unroll
    for (int row = 0; row < 2 && gemm.has_affines(); ++row)
      affines_[row] = gpu::RowAffine::stored(gemm.weights, tile.expert, gated ? row : 0, own_output(row));
  }

  __device__ int warp_outputs() const { return gated_ ? 8 : 16; }
  __device__ int first_output() const {
    return 4 * (C::kGroups * tile_.row_tile + coords_.group) * warp_outputs();
  }

  // Scales, adds the bias, and activates. A gated result replaces the gate's sum.
  __device__ __forceinline__ void activate(float (&sums)[C::kTokens / 2]) const {
    if (gemm_.has_affines()) {
      const float factor = gemm_.scale * gpu::expansion_factor(C::kFormat);
#pragma unroll
      for (int i = 0; i < C::kTokens / 2; ++i) affines_[i / 2 % 2].times(factor).apply(sums[i]);
    }
    with_activation(gemm_.activation, [&](const auto& activation) {
      if (kTakesGate<decltype(activation)> != gated_) return;
#pragma unroll
      for (int first = 0; first < C::kTokens; first += 8) {
        if (first > 0 && first % max(32, C::kTokens / 4) == 0 && first >= tile_.tokens) break;
        activate_pair(activation, sums[first / 2], sums[first / 2 + 2]);
        activate_pair(activation, sums[first / 2 + 1], sums[first / 2 + 3]);
      }
    });
  }

  // For outputs that cannot pass through shared memory.
  __device__ __forceinline__ void store_one_by_one(const float* sums) const {
    const gpu::Gemm::Output& y = gemm_.y;
    const int first = 2 * (coords_.lane % 4);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if ((gated_ && row == 1) || own_output(row) >= gemm_.weights.rows) continue;
      int64_t index = index_of(y, tile_, first, own_output(row));
#pragma unroll
      for (int i = 0; i < C::kTokens / 4; ++i) {
        if (first + i / 2 * 8 + i % 2 >= tile_.tokens) break;
        const float value = sums[i / 2 * 4 + 2 * row + i % 2];
        if (y.dtype == DType::f32) {
          static_cast<float*>(y.data)[index] = value;
        } else {
          static_cast<__nv_bfloat16*>(y.data)[index] = __float2bfloat16(value);
        }
        index += y.stride * (i % 2 ? 7 : 1);
      }
    }
  }

 private:
  __device__ int own_output(int row) const {
    return first_output() + coords_.warp * warp_outputs() + coords_.lane / 4 + (gated_ ? 0 : 8 * row);
  }

  const gpu::Gemm& gemm_;
  const gpu::Tile& tile_;
  ThreadCoords coords_;
  bool gated_;
  gpu::RowAffine affines_[2] = {};
};

// Puts a warp's outputs for kTokens tokens in shared memory. pair(i) gives sums 2i and 2i + 1 in BF16, and
// place(token, run) says where each of the warpgroup's runs of 8 outputs goes.
template <int kTokens, class Pair, class Place>
__device__ __forceinline__ void transpose(int warp, bool gated, const Pair& pair, const Place& place) {
#pragma unroll
  for (int first = 0; first < kTokens; first += 32) {
#pragma unroll
    for (int row = 0; row < 2 && !(gated && row == 1); ++row) {
      const int i = first / 4 + row;
      ptx::stmatrix<true>(place(first + gpu::opaque_lane(), gated ? warp : 2 * warp + row),
                          {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    }
  }
}

template <class C>
__device__ __forceinline__ void finish_tile(const gpu::Gemm& gemm, const gpu::Tile& tile, ThreadCoords coords,
                                            typename C::Shared& shared, float (&sums)[C::kTokens / 2]) {
  const bool gated = gemm.weights.parts > 1;
  const TileOutputs<C> outputs(gemm, tile, coords, gated);
  outputs.activate(sums);
  const Staging<C> staging(gemm, tile, coords, shared);
  if (!staging.possible()) return outputs.store_one_by_one(sums);
#pragma unroll
  for (int first = 0; first + kStagedTokens <= C::kTokens; first += kStagedTokens) {
    if (first >= tile.tokens) break;
    const float* own = sums + first / 2;
    staging.store(first, outputs.first_output(), 4 * outputs.warp_outputs(), [&](auto& rows) {
      transpose<kStagedTokens>(
          coords.warp, gated, [&](int i) { return gpu::pack_bf16(own[2 * i], own[2 * i + 1]); },
          [&](int token, int run) { return &rows[token][8 * run]; });
    });
  }
}

}  // namespace expertly::hopper
