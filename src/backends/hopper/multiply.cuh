// One stage's work for a multiplying warpgroup, in each family of formats. A warpgroup waits for its own
// instructions; the tensor cores stay busy because two warpgroups take turns.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/pipeline.cuh"
#include "backends/hopper/wgmma.cuh"

namespace expertly::hopper {

constexpr int kStepsInBlock = kBlockBytes / 32;

// Where a multiplying thread stands in its tile.
struct Seat {
  int group, warp, lane;
};

template <class C>
__device__ __forceinline__ SharedTile weight_slab(const typename C::Shared& shared, int stage, int block,
                                                  int slab) {
  return SharedTile(shared.weights[stage] + (block * C::kRows + 64 * slab) * kBlockBytes);
}

template <class C, int kWidth>
__device__ __forceinline__ void multiply_bf16(const typename C::Shared& shared, int stage, Seat seat,
                                              float* sums) {
  wgmma_batch<kWidth>(sums, [&] {
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      const SharedTile weights = weight_slab<C>(shared, stage, block, seat.group);
      const SharedTile tokens(shared.tokens[stage][block]);
#pragma unroll
      for (int k = 0; k < kStepsInBlock; ++k) Wgmma<kWidth>::bf16(sums, weights.step(k), tokens.step(k));
    }
  });
}

template <class C, int kWidth>
__device__ __forceinline__ void multiply_four_bit(const typename C::Shared& shared, int stage, Seat seat,
                                                  float* sums) {
  constexpr int kAtomBytes = Atom::bytes(C::kFormat);
  constexpr int kStripBytes = C::kBlocks * kAtomBytes;
  const uint8_t* upper = shared.weights[stage] + 2 * (4 * seat.group + seat.warp) * kStripBytes;
  uint32_t fragments[C::kBlocks][kStepsInBlock][4];
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
    gpu::expand_atoms<C::kFormat>(upper + block * kAtomBytes, upper + kStripBytes + block * kAtomBytes,
                                  fragments[block]);
#pragma unroll
    for (int i = 0; i < 4 * kStepsInBlock; ++i)
      asm volatile("" : "+r"(fragments[block][i / 4][i % 4])::"memory");
  }
  wgmma_batch<kWidth>(sums, [&] {
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      const SharedTile tokens(shared.tokens[stage][block]);
#pragma unroll
      for (int k = 0; k < kStepsInBlock; ++k) Wgmma<kWidth>::bf16(sums, fragments[block][k], tokens.step(k));
    }
  });
}

// Each block of 128 columns has its own scales, so it is summed apart and then added in float32.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_fp8(const Weights& matrix, const typename C::Shared& shared,
                                             int stage, Seat seat, typename C::Sums& sums) {
  const int row_block = seat.group * C::kPasses * 64 / kScaleBlock;
  const bool gated = matrix.parts > 1;
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
    const float* weight_scales = shared.weight_scales[stage][block];
    const float upper = has_block_scales(matrix.format) ? weight_scales[gated ? 0 : row_block] : 1;
    const float lower = has_block_scales(matrix.format) ? weight_scales[gated ? 1 : row_block] : 1;
    const auto* token_scales =
        reinterpret_cast<const float2*>(shared.token_scales[stage][block]) + seat.lane % 4;
    const SharedTile tokens(shared.tokens[stage][block]);
#pragma unroll
    for (int pass = 0; pass < C::kPasses; ++pass) {
      const SharedTile weights = weight_slab<C>(shared, stage, block, seat.group * C::kPasses + pass);
      float partial[kWidth / 2];
      wgmma_batch<kWidth>(partial, [&] {
#pragma unroll
        for (int k = 0; k < kStepsInBlock; ++k)
          Wgmma<kWidth>::fp8(partial, weights.step(k), tokens.step(k), k > 0);
      });
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        const float2 scales = token_scales[4 * j];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scale = (i < 2 ? upper : lower) * (i % 2 ? scales.y : scales.x);
          sums[pass][4 * j + i] = fmaf(partial[4 * j + i], scale, sums[pass][4 * j + i]);
        }
      }
    }
  }
}

// All of a tile's stages, with the narrowest instruction that holds its tokens.
template <class C, int kWidth = C::kTokens>
__device__ __forceinline__ void multiply_tile(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, Seat seat, int tokens,
                                              typename C::Sums& sums) {
  if constexpr (kWidth > C::kTokenStep) {
    if (tokens <= kWidth - C::kTokenStep)
      return multiply_tile<C, kWidth - C::kTokenStep>(params, shared, cursor, seat, tokens, sums);
  }
#pragma unroll 1
  for (int step = 0; step < params.steps; ++step, cursor.advance()) {
    shared.full[cursor.stage].wait(cursor.parity);
    if constexpr (C::kFp8) {
      multiply_fp8<C, kWidth>(params.gemm.weights, shared, cursor.stage, seat, sums);
    } else if constexpr (C::kFourBit) {
      multiply_four_bit<C, kWidth>(shared, cursor.stage, seat, sums[0]);
    } else {
      multiply_bf16<C, kWidth>(shared, cursor.stage, seat, sums[0]);
    }
    __syncwarp();
    if (seat.lane == 0) shared.empty[cursor.stage].arrive();
  }
}

}  // namespace expertly::hopper
