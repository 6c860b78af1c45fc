// The epilogue of tiles whose weights are the A operand: row scales, bias, activation, and the transposition
// to [token, output].
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/staging.cuh"

namespace expertly::hopper {

// A warp's 16 rows are 16 outputs, or the gate and up rows of 8. A gated result replaces the gate's sum.
template <class C>
__device__ __forceinline__ void finish_tile(const gpu::Gemm& gemm, const gpu::Tile& tile, ThreadCoords coords,
                                            typename C::Shared& shared, float (&sums)[C::kTokens / 2]) {
  const bool gated = gemm.weights.parts > 1;
  const int warp_outputs = gated ? 8 : 16;
  const int group_start = C::first_output(gemm, tile) + 4 * coords.group * warp_outputs;
  const auto own_output = [&](int half) {
    return group_start + coords.warp * warp_outputs + coords.lane / 4 + (gated ? 0 : 8 * half);
  };
  const auto sum_of = [&](int half, int column) -> float& {
    return sums[column / 2 * 4 + 2 * half + column % 2];
  };
  constexpr int kColumns = C::kTokens / 4;  // the tokens that one thread has

  // Scale, add the bias, and activate.
  if (gemm.has_affines()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto row = gpu::RowAffine::of(gemm, tile.expert, gated ? half : 0, own_output(half),
                                          gpu::expansion_factor(C::kFormat));
#pragma unroll
      for (int column = 0; column < kColumns; ++column) row.apply(sum_of(half, column));
    }
  }
  with_activation(gemm.activation, [&](const auto& activate) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (column % 8 == 0 && 4 * column >= tile.tokens) break;
      activate_pair(activate, sum_of(0, column), sum_of(1, column));
    }
  });

  // Store through shared memory, or else element by element.
  const Staging<C> staging(gemm, tile, coords, shared);
  if (staging.possible()) {
#pragma unroll
    for (int first = 0; first + kStagedTokens <= C::kTokens; first += kStagedTokens) {
      if (first >= tile.tokens) break;
      staging.store(first, group_start, 4 * warp_outputs, [&](auto& rows) {
#pragma unroll
        for (int token = 0; token < kStagedTokens; token += 32) {
          bf16* row = &rows[token + coords.lane][coords.warp * warp_outputs];
          store_matrices<true>(row, sums + (first + token) / 2, 4);
          if (!gated) store_matrices<true>(row + 8, sums + (first + token) / 2 + 2, 4);
        }
      });
    }
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if ((gated && half == 1) || own_output(half) >= gemm.weights.rows) continue;
    const int first = 2 * (coords.lane % 4);
    int64_t index = staging.index_of(first, own_output(half));
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (first + column / 2 * 8 + column % 2 >= tile.tokens) break;
      staging.store_one(index, sum_of(half, column));
      index += gemm.y.stride * (column % 2 ? 7 : 1);
    }
  }
}

}  // namespace expertly::hopper
