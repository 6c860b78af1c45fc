// The large FP8 tile, the one form in which tokens are the A operand. A thread then has two token scales
// for a block rather than 32, which is what lets its float32 additions keep up with the tensor cores.
// A warpgroup multiplies 64 tokens by 128 weight rows at a time, and adds the products to its sums while the
// other warpgroup multiplies.
#pragma once

#include "backends/hopper/wide_epilogue.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {

// A thread's scales in one stage, for kHalves of the tile's two halves of 128 rows.
template <int kHalves>
struct WideScales {
  float of_tokens[2];
  float2 of_weights[kHalves];  // gate and up

  template <class C>
  __device__ __forceinline__ static WideScales load(const typename C::Shared& shared, int stage, int token,
                                                    int first_half) {
    const float* own = shared.token_scales[stage][0] + scale_index(token);
    WideScales scales{{own[0], own[scale_index(8)]}};
#pragma unroll
    for (int i = 0; i < kHalves; ++i) scales.of_weights[i] = shared.weight_scales[stage][0][first_half + i];
    return scales;
  }

  // Sum i of a half takes that half's product i / 2 % 4.
  __device__ __forceinline__ void multiply(float (&products)[kHalves][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i)
      products[i / 4][i % 4] = (i / 2 % 2 ? of_weights[i / 4].y : of_weights[i / 4].x) * of_tokens[i % 2];
    ptx::pin<4 * kHalves>(products[0]);
  }
};

// Consumes all of a tile's stages.
//
// The other warpgroup's batch only just covers this one's additions, and shared memory answers slowly while a
// batch runs. So whatever is asked of it is used a batch later.
template <class C, int kHalves>
__device__ __forceinline__ void multiply_wide(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, ThreadCoords coords,
                                              WideSums& sums) {
  const int first_token = kHalves == 2 ? 64 * coords.group : 0;
  const int first_half = kHalves == 2 ? 0 : coords.group;
  const auto load_scales = [&] {
    return WideScales<kHalves>::template load<C>(
        shared, cursor.stage, first_token + 16 * coords.warp + coords.lane / 4, first_half);
  };
  cursor.stage = uniform(cursor.stage);  // so that the descriptors are made in uniform registers
  WideScales<kHalves> scales = load_scales();

  const auto multiply_stage = [&](bool is_last) {
    const int stage = cursor.stage;
    const ptx::SharedTile tokens(C::tokens(shared, stage) + first_token * kBlockBytes);
    const ptx::SharedTile weights(C::weights(shared, stage) + 128 * first_half * kBlockBytes);
    cursor.advance();
    bool next_is_full = false;
    const auto begin_next = [&] {
      if (is_last) return;
      if (!next_is_full) shared.full[cursor.stage].wait(cursor.parity);
      scales = load_scales();
    };
    float partial[64];
    float products[kHalves][4];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::wgmma_await<128>(partial, [&] {
        ptx::wgmma_start([&] {
#pragma unroll
          for (int k = 0; k < kMmasInBlock; ++k)
            ptx::Wgmma<128>::fp8(partial, tokens.at(32 * k), weights.at(128 * half * kBlockBytes + 32 * k),
                                 k > 0);
        });
        if (half == 0) scales.multiply(products);
        if (half < kHalves - 1) next_is_full = shared.full[cursor.stage].has_ended(cursor.parity);
        if (half == 1) begin_next();
      });
      if (half == kHalves - 1) shared.release(stage, coords.lane);
#pragma unroll
      for (int i = 0; i < 64; ++i)
        sums[64 * half + i] = fmaf(partial[i], products[half][i / 2 % 4], sums[64 * half + i]);
      ptx::pin<64>(sums + 64 * half);
    }
    // A tile of few tokens is bound by its loads, so it gives a stage back before it waits for the next.
    if (kHalves == 1) begin_next();
  };
  multiply_stage(params.k_tiles == 1);  // apart, so that no sum has to be cleared first
#pragma unroll 1
  for (int k_tile = 1; k_tile < params.k_tiles; ++k_tile) multiply_stage(k_tile == params.k_tiles - 1);
}

// The tile's first stage must be full.
template <class C, class Memory>
__device__ __forceinline__ void run_wide_tile(const GemmParams& params, const OutputMap& output,
                                              Memory& shared, Cursor<C::kStages>& cursor, ThreadCoords coords,
                                              const gpu::Tile& tile) {
  WideSums sums = {};
  if (splits_rows(tile)) {
    multiply_wide<C, 1>(params, shared, cursor, coords, sums);
  } else {
    multiply_wide<C, 2>(params, shared, cursor, coords, sums);
  }
  coords.lane = ptx::opaque(coords.lane);  // else addresses for the outputs would take registers all along
  WideEpilogue<C, Memory>(params.gemm, tile, coords, shared).run(output, sums);
}

}  // namespace expertly::hopper
