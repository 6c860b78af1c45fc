// The large FP8 tile, the one form in which tokens are the A operand. A thread then has two token scales
// for a block rather than 32, which is what lets its float32 additions keep up with the tensor cores.
// Each warpgroup holds 64 tokens in registers, and takes the tile's 256 weight rows in quarters: it adds one
// quarter to its sums while the next is multiplied.
#pragma once

#include "backends/cuda/quantize.cuh"
#include "backends/hopper/fetch.cuh"
#include "backends/hopper/staging.cuh"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/mma.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {

// A thread has two tokens, 8 apart. Sums 4j and 4j + 1 are the first one's, for two of the j-th 8 weight
// rows, and the next two are the other's. With a gate, runs of 8 rows are gate and up by turns.
using WideSums = float[128];

// What a thread takes from a stage before it multiplies.
template <class C>
struct WideInputs {
  uint32_t tokens[kMmasInBlock][4];
  float token_scales[2];
  float4 weight_scales;  // gate and up, for each half of the rows

  __device__ __forceinline__ void load(const typename C::Shared& shared, int stage, ThreadCoords coords) {
    const int first = 64 * coords.group + 16 * coords.warp;
    const uint8_t* row = C::tokens(shared, stage) + (first + coords.lane % 16) * kBlockBytes;
#pragma unroll
    for (int k = 0; k < kMmasInBlock; ++k)
      ptx::ldmatrix(tokens[k], row + ((2 * k + coords.lane / 16) ^ coords.lane % 8) * 16);
    const float* own = shared.token_scales[stage][0] + first + C::scale_index(coords.lane / 4);
    token_scales[0] = own[0];
    token_scales[1] = own[C::scale_index(8)];
    weight_scales = *reinterpret_cast<const float4*>(shared.weight_scales[stage]);
  }
};

template <class C>
__device__ __forceinline__ void multiply_wide(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, ThreadCoords coords,
                                              WideSums& sums) {
#pragma unroll 1
  for (int k_tile = 0; k_tile < params.k_tiles; ++k_tile, cursor.advance()) {
    shared.full[cursor.stage].wait(cursor.parity);
    WideInputs<C> inputs;
    inputs.load(shared, cursor.stage, coords);
    const ptx::SharedTile weights(C::weights(shared, cursor.stage));
    float partial[2][32];
    const auto start = [&](int quarter) {
      ptx::pin<32>(partial[quarter % 2]);
      ptx::wgmma_start([&] {
#pragma unroll
        for (int k = 0; k < kMmasInBlock; ++k)
          ptx::Wgmma<64>::fp8(partial[quarter % 2], inputs.tokens[k],
                              weights.at(64 * quarter * kBlockBytes + 32 * k), k > 0);
      });
    };
    start(0);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (quarter < 3) {
        start(quarter + 1);
        ptx::wgmma_wait<1>();
      } else {
        ptx::wgmma_fence();  // keeps the third quarter's additions ahead of the wait
        ptx::wgmma_wait<0>();
        shared.release(cursor.stage, coords.lane);
      }
      ptx::pin<32>(partial[quarter % 2]);
      const float gate = quarter < 2 ? inputs.weight_scales.x : inputs.weight_scales.z;
      const float up = quarter < 2 ? inputs.weight_scales.y : inputs.weight_scales.w;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& sum = sums[32 * quarter + i];
        sum = fmaf(partial[quarter % 2][i], (i / 4 % 2 ? up : gate) * inputs.token_scales[i / 2 % 2], sum);
      }
      ptx::pin<32>(sums + 32 * quarter);
    }
  }
}

// Rounds the tile's outputs to FP8 for the next GEMM. A warp has all 128 gated outputs of its 16 tokens,
// which are exactly one scale's worth.
template <class C>
__device__ __forceinline__ void requantize_wide(const gpu::Gemm& gemm, const gpu::Tile& tile,
                                                ThreadCoords coords, typename C::Shared& shared,
                                                const WideSums& sums) {
  const int first_token = 64 * coords.group + 16 * coords.warp;
  const int outputs = gemm.weights.rows - C::first_output(gemm, tile);
  auto* rows = shared.outputs[coords.group] + 16 * coords.warp;
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float values[32];
    float amax = gpu::kMinAmax;
#pragma unroll
    for (int run = 0; run < 16; ++run) {
      const uint32_t pair =
          8 * run < outputs ? gpu::pack_bf16(sums[8 * run + 2 * half], sums[8 * run + 2 * half + 1]) : 0;
      values[2 * run] = __uint_as_float(pair << 16);
      values[2 * run + 1] = __uint_as_float(pair & 0xFFFF0000);
      amax = fmaxf(amax, fmaxf(fabsf(values[2 * run]), fabsf(values[2 * run + 1])));
    }
    const gpu::Fp8Scale scale(gpu::max_of_lanes<4>(amax));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = scale.round_four(values + 16 * i + 4 * j);
      ptx::stmatrix<false>(&rows[8 * half + coords.lane % 8][32 * i + coords.lane / 8 * 8], words);
    }
    const int token = first_token + 8 * half + coords.lane / 4;
    if (coords.lane % 4 == 0 && token < tile.tokens) {
      gemm.y.scales[int64_t{tile.first_token + token} * ceil_div(gemm.weights.rows, kScaleBlock) +
                    tile.row_tile] = scale.value;
    }
  }
  __syncwarp();

  // In 16 staged bytes, two runs of 8 outputs alternate by twos.
  const int offset = coords.lane % 8 * 16;
  const int token = first_token + coords.lane / 8;
  uint8_t* to = static_cast<uint8_t*>(gemm.y.data) + (tile.first_token + token) * gemm.y.stride +
                C::first_output(gemm, tile) + offset;
#pragma unroll
  for (int i = 0; i < 16; i += 4, to += 4 * gemm.y.stride) {
    const uint4 mixed = *reinterpret_cast<const uint4*>(&rows[i + coords.lane / 8][offset / 2]);
    ptx::store16(to,
                 {__byte_perm(mixed.x, mixed.y, 0x5410), __byte_perm(mixed.z, mixed.w, 0x5410),
                  __byte_perm(mixed.x, mixed.y, 0x7632), __byte_perm(mixed.z, mixed.w, 0x7632)},
                 token + i < tile.tokens && offset < outputs);
  }
}

template <class C>
__device__ __forceinline__ void finish_wide(const gpu::Gemm& gemm, const gpu::Tile& tile, ThreadCoords coords,
                                            typename C::Shared& shared, WideSums& sums) {
  const bool gated = gemm.weights.parts > 1;
  const int first_output = C::first_output(gemm, tile);
  const auto output_of = [&](int i) {
    return first_output + (gated ? i / 8 : i / 4) * 8 + coords.lane % 4 * 2 + i % 2;
  };

  if (gemm.has_affines()) {
#pragma unroll
    for (int column = 0; column < 64; ++column) {
      const int i = column / 2 * 4 + column % 2;
      const auto row = gpu::RowAffine::of(gemm, tile.expert, gated ? i / 4 % 2 : 0, output_of(i));
      row.apply(sums[i]);
      row.apply(sums[i + 2]);
    }
  }
  with_activation(gemm.activation, [&](const auto& activate) {
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (i == 32 && first_output + 64 >= gemm.weights.rows) break;
      activate_pair(activate, sums[i / 4 * 8 + i % 4], sums[i / 4 * 8 + i % 4 + 4]);
    }
  });
  if (gemm.y.dtype == DType::e4m3) return requantize_wide<C>(gemm, tile, coords, shared, sums);

  const Staging<C> staging(gemm, tile, coords, shared);
  // Stores the part-th 64 outputs, whose runs of 8 are `apart` sums from each other.
  const auto stage = [&](int part, int apart) {
    staging.store(64 * coords.group, first_output + 64 * part, 64, [&](auto& rows) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bf16* row = &rows[16 * coords.warp + i % 2 * 8 + coords.lane % 8][i / 2 * 32 + coords.lane / 8 * 8];
        store_matrices<false>(row, sums + (8 * part + i / 2 * 4) * apart + i % 2 * 2, apart);
      }
    });
  };
  if (!staging.possible()) {
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      const int token = 64 * coords.group + 16 * coords.warp + coords.lane / 4 + i / 2 % 2 * 8;
      if (token < tile.tokens && output_of(i) < gemm.weights.rows && !(gated && i / 4 % 2))
        staging.store_one(staging.index_of(token, output_of(i)), sums[i]);
    }
  } else if (gated) {
#pragma unroll
    for (int part = 0; part < 2; ++part) stage(part, 8);
  } else {
#pragma unroll
    for (int part = 0; part < 4; ++part) stage(part, 4);
  }
}

template <class C>
__device__ __forceinline__ void run_wide_tile(const GemmParams& params, typename C::Shared& shared,
                                              Cursor<C::kStages>& cursor, ThreadCoords coords,
                                              const gpu::Tile& tile) {
  // A warpgroup with no tokens must still release every stage, or the producer would wait for ever.
  if (64 * coords.group >= tile.tokens) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < params.k_tiles; ++k_tile, cursor.advance()) {
      shared.full[cursor.stage].wait(cursor.parity);
      shared.release(cursor.stage, coords.lane);
    }
    return;
  }
  WideSums sums = {};
  multiply_wide<C>(params, shared, cursor, coords, sums);
  coords.lane = ptx::opaque(coords.lane);  // else addresses for the outputs would take registers all along
  finish_wide<C>(params.gemm, tile, coords, shared, sums);
}

}  // namespace expertly::hopper
