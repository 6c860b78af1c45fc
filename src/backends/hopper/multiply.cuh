// One stage's work for a multiplying warpgroup, in each family of formats. A warpgroup waits for its own
// instructions; the tensor cores stay busy because two warpgroups take turns.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/pipeline.cuh"
#include "backends/hopper/wgmma.cuh"

namespace expertly::hopper {

template <class C, int kWidth>
__device__ __forceinline__ void multiply_bf16(const typename C::Shared& shared, int stage, Seat seat,
                                              float* sums) {
  const SharedTile weights(shared.weights[stage] + 64 * seat.group * kBlockBytes);
  const SharedTile tokens(shared.tokens[stage]);
  wgmma_batch<kWidth>(sums, [&] {
#pragma unroll
    for (int i = 0; i < C::kBlocks * kStepsInBlock; ++i) {
      const int block = i / kStepsInBlock * kBlockBytes;
      const int k = i % kStepsInBlock * 32;
      Wgmma<kWidth>::bf16(sums, weights.at(block * C::kRows + k), tokens.at(block * C::kTokens + k));
    }
  });
}

// Each block is expanded while the one before it is multiplied.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_four_bit(const typename C::Shared& shared, int stage, Seat seat,
                                                  float* sums) {
  constexpr int kAtomBytes = Atom::bytes(C::kFormat);
  constexpr int kStripBytes = C::kBlocks * kAtomBytes;
  const uint8_t* upper = shared.weights[stage] + 2 * (4 * seat.group + seat.warp) * kStripBytes;
  const SharedTile tokens(shared.tokens[stage]);
  gpu::PackedAtoms<C::kFormat> packed[C::kBlocks];
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block)
    packed[block].load(upper + block * kAtomBytes, kStripBytes, seat.lane);

  uint32_t fragments[C::kBlocks][kStepsInBlock][4];
  wgmma_await<kWidth>(sums, [&] {
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      packed[block].expand(fragments[block]);
#pragma unroll
      for (int i = 0; i < 4 * kStepsInBlock; ++i)
        asm volatile("" : "+r"(fragments[block][i / 4][i % 4])::"memory");
      wgmma_start([&] {
#pragma unroll
        for (int k = 0; k < kStepsInBlock; ++k) {
          Wgmma<kWidth>::bf16(sums, fragments[block][k],
                              tokens.at(block * C::kTokens * kBlockBytes + 32 * k));
        }
      });
    }
  });
}

// Each block of 128 columns has its own scales, so it is summed apart and then added in float32.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_fp8(const typename C::Shared& shared, int stage, Seat seat,
                                             float* sums) {
  const SharedTile weights(shared.weights[stage] + 64 * seat.group * kBlockBytes);
  const SharedTile tokens(shared.tokens[stage]);
  float partial[C::kBlocks][kWidth / 2];
  float2 weight_scales[C::kBlocks];
  float4 token_scales[C::kBlocks][ceil_div(kWidth, 16)];
  wgmma_await<C::kBlocks * kWidth>(partial[0], [&] {
    wgmma_start([&] {
#pragma unroll
      for (int i = 0; i < C::kBlocks * kStepsInBlock; ++i) {
        const int block = i % C::kBlocks;
        const int k = i / C::kBlocks * 32;
        Wgmma<kWidth>::fp8(partial[block], weights.at(block * C::kRows * kBlockBytes + k),
                           tokens.at(block * C::kTokens * kBlockBytes + k), k > 0);
      }
    });
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      weight_scales[block] = shared.weight_scales[stage][block][seat.group];
#pragma unroll
      for (int i = 0; i < ceil_div(kWidth, 16); ++i) {
        token_scales[block][i] =
            reinterpret_cast<const float4*>(shared.token_scales[stage][block])[4 * i + seat.lane % 4];
      }
    }
  });
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      const float4 four = token_scales[block][i / 8];
      const float token = i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
      sums[i] = fmaf(partial[block][i], (i % 4 < 2 ? weight_scales[block].x : weight_scales[block].y) * token,
                     sums[i]);
    }
  }
}

// All of a tile's stages, with the narrowest instruction that holds its tokens.
template <class C, int kWidth = C::kTokens>
__device__ __forceinline__ void multiply_tile(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, Seat seat, int tokens,
                                              float* sums) {
  if constexpr (kWidth > C::kTokenStep) {
    if (tokens <= kWidth - C::kTokenStep)
      return multiply_tile<C, kWidth - C::kTokenStep>(params, shared, cursor, seat, tokens, sums);
  }
#pragma unroll 1
  for (int step = 0; step < params.steps; ++step, cursor.advance()) {
    shared.full[cursor.stage].wait(cursor.parity);
    if constexpr (C::kFp8) {
      multiply_fp8<C, kWidth>(shared, cursor.stage, seat, sums);
    } else if constexpr (C::kFourBit) {
      multiply_four_bit<C, kWidth>(shared, cursor.stage, seat, sums);
    } else {
      multiply_bf16<C, kWidth>(shared, cursor.stage, seat, sums);
    }
    shared.empty[cursor.stage].arrive_as_warp(seat.lane);
  }
}

}  // namespace expertly::hopper
