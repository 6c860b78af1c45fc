// The consumers' main loop, in each family of formats. A warpgroup waits for its own instructions; the tensor
// cores stay busy because two warpgroups take turns.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/pipeline.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {

template <class C, int kWidth>
__device__ __forceinline__ void multiply_bf16(const Operands& operands, float* sums) {
  const ptx::SharedTile weights(operands.weights);
  const ptx::SharedTile tokens(operands.tokens, C::kRunPitch);
  ptx::wgmma_batch<kWidth>(sums, [&] {
#pragma unroll
    for (int i = 0; i < C::kBlocks * kMmasInBlock; ++i) {
      const int block = i / kMmasInBlock;
      const int k = i % kMmasInBlock * 32;
      ptx::Wgmma<kWidth>::bf16(sums, weights.at(block * C::kWeightPitch + k),
                               tokens.at(block * C::kTokenPitch + k));
    }
  });
}

// Whether all of a warpgroup's MXFP4 scales in a stage are under 2.
template <class C>
__device__ __forceinline__ bool has_small_scales(const uint8_t* weights) {
  const uint32_t lane = gpu::opaque_lane();  // else the address would keep a register
  const uint8_t* atom = weights + (lane / 4 * C::kBlocks + lane % C::kBlocks) * Atom::bytes(C::kFormat);
  const uint4 scales = *reinterpret_cast<const uint4*>(atom + Atom::kCodeBytes);
  return gpu::WarpHasSmallScales{}((scales.x | scales.y | scales.z | scales.w) & 0x80808080);
}

// Each block is expanded while the one before it is multiplied.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_four_bit(const Operands& operands, ThreadCoords coords,
                                                  float* sums) {
  constexpr int kStripBytes = C::kBlocks * Atom::bytes(C::kFormat);
  const ptx::SharedTile tokens(operands.tokens, C::kRunPitch);
  const auto multiply = [&](int block, uint32_t (&fragments)[kMmasInBlock][4]) {
    ptx::pin<4 * kMmasInBlock>(fragments[0]);
    ptx::wgmma_start([&] {
#pragma unroll
      for (int k = 0; k < kMmasInBlock; ++k)
        ptx::Wgmma<kWidth>::bf16(sums, fragments[k], tokens.at(block * C::kTokenPitch + 32 * k));
    });
    if (block == C::kBlocks - 1) {
      ptx::wgmma_wait<0>();
      ptx::pin<kWidth / 2>(sums);
    } else if (block > 0) {
      ptx::wgmma_wait<1>();  // frees the registers of the block before
    }
  };
  // A warpgroup's warps must run the same wgmma, so they must agree on how to expand.
  const bool small = C::kFormat == Format::mxfp4 && C::kBlocks > 1 && has_small_scales<C>(operands.weights);
  ptx::pin<kWidth / 2>(sums);
  gpu::expand_blocks<C::kFormat, C::kBlocks, true>(operands.weights + 2 * coords.warp * kStripBytes,
                                                   kStripBytes, coords.lane, multiply,
                                                   [&](uint32_t /*own*/) { return small; });
}

// Multiplies a few tokens, where expanding is all the work. mma.sync gives wgmma's bits, for fewer
// instructions.
template <class C, int kWidth>
__device__ __forceinline__ void stream_four_bit(const Operands& operands, ThreadCoords coords, float* sums) {
  constexpr int kStripBytes = C::kBlocks * Atom::bytes(C::kFormat);
  const uint8_t* token = operands.tokens + coords.lane % 8 * kBlockBytes;
  gpu::expand_blocks<C::kFormat, C::kBlocks, true>(
      operands.weights + 2 * coords.warp * kStripBytes, kStripBytes, coords.lane,
      [&](int block, const auto& fragments) {
#pragma unroll
        for (int first = 0; first < kWidth; first += 8) {
          gpu::multiply_block(reinterpret_cast<float (&)[4]>(sums[first / 2]), fragments, [&](int half) {
            return token + block * C::kTokenPitch + first / 8 * C::kRunPitch +
                   ((4 * half + coords.lane / 8) ^ coords.lane % 8) * 16;
          });
        }
      });
}

// The scale of the token that a thread's sum i belongs to.
template <int kWidth>
struct TokenScales {
  float4 fours[ceil_div(kWidth, 16)];

  __device__ __forceinline__ void load(const float* scales, int lane) {
#pragma unroll
    for (int i = 0; i < ceil_div(kWidth, 16); ++i)
      fours[i] = reinterpret_cast<const float4*>(scales)[4 * i + lane % 4];
  }

  __device__ __forceinline__ float operator[](int i) const {
    const float4 four = fours[i / 8];
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
  }
};

// Each block of 128 columns has its own scales, so it is summed apart and then added in float32.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_fp8(const Operands& operands, ThreadCoords coords, float* sums) {
  const ptx::SharedTile weights(operands.weights);
  const ptx::SharedTile tokens(operands.tokens, C::kRunPitch);
  float partial[C::kBlocks][kWidth / 2];
  float2 weight_scales[C::kBlocks];
  TokenScales<kWidth> token_scales[C::kBlocks];
  ptx::wgmma_await<C::kBlocks * kWidth>(partial[0], [&] {
    ptx::wgmma_start([&] {
#pragma unroll
      for (int i = 0; i < C::kBlocks * kMmasInBlock; ++i) {
        const int block = i % C::kBlocks;
        const int k = i / C::kBlocks * 32;
        ptx::Wgmma<kWidth>::fp8(partial[block], weights.at(block * C::kWeightPitch + k),
                                tokens.at(block * C::kTokenPitch + k), k > 0);
      }
    });
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      weight_scales[block] = operands.weight_scales[block * C::kGroups];
      token_scales[block].load(operands.token_scales + block * C::kTokens, coords.lane);
    }
  });
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      sums[i] = fmaf(partial[block][i],
                     (i % 4 < 2 ? weight_scales[block].x : weight_scales[block].y) * token_scales[block][i],
                     sums[i]);
    }
  }
}

// Expands MXFP4 weights to E4M3, relative to the largest scale that their row has had so far.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_mxfp4_fp8(const Operands& operands, ThreadCoords coords,
                                                   gpu::RowExponents& exponents, float* sums) {
  constexpr int kAtomBytes = Atom::bytes(C::kFormat);
  constexpr int kStripBytes = 2 * C::kBlocks * kAtomBytes;
  const uint8_t* upper = operands.weights + 2 * coords.warp * kStripBytes;
  const ptx::SharedTile tokens(operands.tokens, C::kRunPitch);
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
    gpu::PackedAtoms<Format::mxfp4> packed[2];
#pragma unroll
    for (int atom = 0; atom < 2; ++atom)
      packed[atom].load(upper + (2 * block + atom) * kAtomBytes, kStripBytes, coords.lane);
    exponents.raise<kWidth / 2>(packed, sums);

    uint32_t fragments[2][2][4];
    float partial[kWidth / 2] = {};  // ptxas drops the zeros, and without them may run out of registers
    TokenScales<kWidth> token_scales;
    ptx::wgmma_await<kWidth>(partial, [&] {
#pragma unroll
      for (int atom = 0; atom < 2; ++atom) {
        packed[atom].expand_to_e4m3(exponents.largest, fragments[atom]);
        ptx::pin<8>(fragments[atom][0]);
        ptx::wgmma_start([&] {
#pragma unroll
          for (int k = 2 * atom; k < 2 * atom + 2; ++k)
            ptx::Wgmma<kWidth>::fp8(partial, fragments[atom][k % 2],
                                    tokens.at(block * C::kTokenPitch + 32 * k), k > 0);
        });
      }
      token_scales.load(operands.token_scales + block * C::kTokens, coords.lane);
    });
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] = fmaf(partial[i], token_scales[i], sums[i]);
  }
}

template <class C, int kWidth>
constexpr bool kStreamsFourBit = C::kFourBit && !C::kFp8Tokens && (C::kGroups == 1 || kWidth == 8);

template <class C, int kWidth>
__device__ __forceinline__ void multiply_stage(const Operands& operands, ThreadCoords coords,
                                               gpu::RowExponents& exponents, float* sums) {
  if constexpr (C::kFormat == Format::mxfp4_fp8) {
    multiply_mxfp4_fp8<C, kWidth>(operands, coords, exponents, sums);
  } else if constexpr (C::kFp8Tokens) {
    multiply_fp8<C, kWidth>(operands, coords, sums);
  } else if constexpr (kStreamsFourBit<C, kWidth>) {
    stream_four_bit<C, kWidth>(operands, coords, sums);
  } else if constexpr (C::kFourBit) {
    multiply_four_bit<C, kWidth>(operands, coords, sums);
  } else {
    multiply_bf16<C, kWidth>(operands, sums);
  }
}

// Follows multiply_stage. wgmma has been waited for by then, but mma.sync's loads may be in flight.
template <class C, int kWidth>
__device__ __forceinline__ void release_stage(Barrier& empty, const float* sums, int lane) {
  if constexpr (kStreamsFourBit<C, kWidth>) {
    uint32_t loaded = 0;
#pragma unroll
    for (int first = 0; first < kWidth; first += 8) loaded |= __float_as_uint(sums[first / 2]);
    empty.arrive_after(loaded, lane);
  } else {
    empty.arrive_as_warp(lane);
  }
}

// Calls add_stage(to) for each K tile, which must add the next stage to those sums.
template <class C, int kWidth, class AddStage>
__device__ __forceinline__ void sum_stages(const gpu::Gemm& gemm, int k_tiles, float* sums,
                                           const AddStage& add_stage) {
  if constexpr (C::kFormat == Format::bf16 && C::kTokens <= 128) {
    static_assert(kSliceBlocks % C::kBlocks == 0);
    const int each = gemm.by_slices ? kSliceBlocks / C::kBlocks : k_tiles;
#pragma unroll 1
    for (; k_tiles > 0; k_tiles -= each) {
      float slice[kWidth / 2] = {};
#pragma unroll 1
      for (int left = ::min(each, k_tiles); left > 0; --left) add_stage(slice);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) sums[i] += slice[i];
    }
  } else {
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) add_stage(sums);
  }
}

// Consumes all of a tile's stages, with the narrowest instruction that holds its tokens.
template <class C, int kWidth = C::kTokens, class AfterStage>
__device__ __forceinline__ void multiply_tile(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, ThreadCoords coords, int tokens,
                                              float* sums, const AfterStage& after_stage) {
  if constexpr (kWidth > C::kTokenMultiple) {
    if (tokens <= kWidth - C::kTokenMultiple)
      return multiply_tile<C, kWidth - C::kTokenMultiple>(params, shared, cursor, coords, tokens, sums,
                                                          after_stage);
  }
  gpu::RowExponents exponents;
  sum_stages<C, kWidth>(params.gemm, params.k_tiles, sums, [&](float* to) {
    shared.full[cursor.stage].wait(cursor.parity);
    multiply_stage<C, kWidth>(C::operands(shared, cursor.stage, coords.group), coords, exponents, to);
    release_stage<C, kWidth>(shared.empty[cursor.stage], to, coords.lane);
    cursor.advance();
    after_stage();
  });
  if constexpr (C::kFormat == Format::mxfp4_fp8) exponents.restore<kWidth / 2>(sums);
}

}  // namespace expertly::hopper
