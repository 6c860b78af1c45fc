// The large FP8 tile, the one form in which tokens are the A operand. A thread then has two token scales
// for a block rather than 32, which is what lets its float32 additions keep up with the tensor cores.
// Each warpgroup takes 128 weight rows, and the tile's tokens in passes of 64.
#pragma once

#include "backends/hopper/staging.cuh"
#include "backends/hopper/wgmma.cuh"

namespace expertly::hopper {

// A thread has two tokens of each pass. In each 16 weight rows it has two of the first 8 and the same two
// of the second 8: with a gate, those are gate and up.
using WideSums = float[2][64];

// The two warpgroups start their products by turns, so that one adds while the other multiplies.
struct TensorTurns {
  __device__ static void take(Seat seat) { asm volatile("bar.sync %0, 256;" ::"r"(4 + seat.group)); }
  __device__ static void pass(Seat seat) { asm volatile("bar.arrive %0, 256;" ::"r"(5 - seat.group)); }
};

template <class C, int kPasses>
__device__ __forceinline__ void multiply_wide(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, Seat seat, WideSums& sums) {
  const int own_scale = C::scale_place(16 * seat.warp + seat.lane / 4);
#pragma unroll 1
  for (int step = 0; step < params.steps; ++step, cursor.advance()) {
    const int stage = cursor.stage;
    shared.full[stage].wait(cursor.parity);
    const SharedTile weights(C::weights(shared, stage) + 128 * seat.group * kBlockBytes);
    const SharedTile tokens(C::tokens(shared, stage));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float partial[64];
      float scales[4];
      TensorTurns::take(seat);
      wgmma_await<128>(partial, [&] {
        wgmma_start([&] {
#pragma unroll
          for (int k = 0; k < kStepsInBlock; ++k) {
            Wgmma<128>::fp8(partial, tokens.at(64 * pass * kBlockBytes + 32 * k), weights.at(32 * k), k > 0);
          }
        });
        TensorTurns::pass(seat);
        const float2 weight = shared.weight_scales[stage][0][seat.group];
        const float* token = shared.token_scales[stage][0] + 64 * pass + own_scale;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          scales[i] = (i < 2 ? weight.x : weight.y) * token[i % 2 * C::scale_place(8)];
        pin<4>(scales);
      });
      if (pass == kPasses - 1) shared.release(stage, seat.lane);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[pass][i] = fmaf(partial[i], scales[i / 2 % 4], sums[pass][i]);
    }
  }
}

template <class C>
__device__ __forceinline__ void finish_wide(const gpu::Gemm& gemm, const gpu::Tile& tile, Seat seat,
                                            typename C::Shared& shared, WideSums& sums) {
  const bool gated = gemm.weights.parts > 1;
  const int group_start = C::first_output(gemm, tile) + seat.group * (gated ? 64 : 128);
  const auto output_of = [&](int i) {
    return group_start + (gated ? i / 8 : i / 4) * 8 + seat.lane % 4 * 2 + i % 2;
  };

  if (RowAffine::needed(gemm)) {
#pragma unroll
    for (int column = 0; column < 32; ++column) {
      const int i = column / 2 * 4 + column % 2;
      const auto row = RowAffine::of(gemm, tile.expert, gated ? i / 4 % 2 : 0, output_of(i));
#pragma unroll
      for (int token = 0; token < 4; ++token) row.apply(sums[token / 2][i + token % 2 * 2]);
    }
  }
  with_activation(gemm.activation, [&](const auto& activate) {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      if (64 * pass >= tile.tokens) break;
#pragma unroll
      for (int i = 0; i < 32; ++i)
        activate_pair(activate, sums[pass][i / 4 * 8 + i % 4], sums[pass][i / 4 * 8 + i % 4 + 4]);
    }
  });

  const Staging<C> staging(gemm, tile, seat, shared);
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    if (64 * pass >= tile.tokens) break;
    // 64 outputs, whose runs of 8 are `apart` sums from each other.
    const auto stage = [&](int first_output, const float* own, int apart) {
      staging.pass(64 * pass, first_output, 64, [&](auto& rows) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          bf16* row = &rows[16 * seat.warp + i % 2 * 8 + seat.lane % 8][i / 2 * 32 + seat.lane / 8 * 8];
          store_matrices<false>(row, own + i / 2 * 4 * apart + i % 2 * 2, apart);
        }
      });
    };
    if (!staging.possible()) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const int token = 64 * pass + 16 * seat.warp + seat.lane / 4 + i / 2 % 2 * 8;
        if (token < tile.tokens && output_of(i) < gemm.weights.rows && !(gated && i / 4 % 2)) {
          staging.store_one(staging.place(token, output_of(i)), sums[pass][i]);
        }
      }
    } else if (gated) {
      stage(group_start, sums[pass], 8);
    } else {
      stage(group_start, sums[pass], 4);
      stage(group_start + 64, sums[pass] + 32, 4);
    }
  }
}

template <class C>
__device__ __forceinline__ void run_wide_tile(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, Seat seat, const gpu::Tile& tile) {
  WideSums sums = {};
  if (tile.tokens > 64) {
    multiply_wide<C, 2>(params, shared, cursor, seat, sums);
  } else {
    multiply_wide<C, 1>(params, shared, cursor, seat, sums);
  }
  finish_wide<C>(params.gemm, tile, seat, shared, sums);
}

}  // namespace expertly::hopper
