// The epilogue of the large FP8 tile: row scales, bias, activation, and outputs in BF16 or FP8. A warp has 16
// tokens to itself.
#pragma once

#include "backends/hopper/quad_row.cuh"
#include "backends/hopper/staging.cuh"
#include "backends/hopper/tensor_maps.h"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {

// A thread has two tokens, 8 apart. Sums 4j and 4j + 1 are the first one's, for two of the j-th 8 weight
// rows, and the next two are the other's. With a gate, runs of 8 rows are gate and up by turns.
using WideSums = float[128];

// A warpgroup has 64 tokens and all 256 rows. Where that would leave one idle, each has half of the rows.
__device__ __forceinline__ bool splits_rows(const gpu::Tile& tile) { return tile.tokens <= 64; }

// What the epilogue adds to the block's shared memory.
template <class Base>
struct WideMemory : Base {
  static constexpr int kBoxes = 2;  // of each warp

  float2 amax[8][8];
  alignas(1024) bf16 boxes[8][kBoxes][kWarpTokens][64];  // under the 128-byte swizzle
};

template <class C, class Memory>
class WideEpilogue {
 public:
  __device__ WideEpilogue(const gpu::Gemm& gemm, const gpu::Tile& tile, ThreadCoords coords, Memory& shared)
      : gemm_(gemm), tile_(tile), coords_(coords), shared_(shared), gated_(gemm.weights.parts > 1) {
    const bool split = splits_rows(tile);
    const int share = split ? C::outputs(gemm) / 2 : C::outputs(gemm);
    const int token = (split ? 0 : 64 * coords.group) + 16 * coords.warp;
    first_token_ = tile.first_token + token;
    tokens_ = ::min(tile.tokens - token, kWarpTokens);
    first_output_ = C::first_output(gemm, tile) + (split ? coords.group * share : 0);
    outputs_ = ::min(gemm.weights.rows - first_output_, share);
  }

  __device__ __forceinline__ void run(const OutputMap& output, WideSums& sums) const {
    if (tokens_ <= 0) return;
    if (gemm_.has_affines()) apply_affines(sums);
    with_activation(gemm_.activation, [&](const auto& activate) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (i == 32 && outputs_ <= 64) break;
        activate_pair(activate, sums[i / 4 * 8 + i % 4], sums[i / 4 * 8 + i % 4 + 4]);
      }
    });
    if (gemm_.y.dtype == DType::e4m3) return store_fp8(sums);
    if (!output.given) return store_one_by_one(sums);
    if (gated_) return store_bf16<8>(output.map, sums);
    store_bf16<4>(output.map, sums);
  }

 private:
  // Sum i's output, counted from this warp's first.
  __device__ int output_of(int i) const {
    return (gated_ ? i / 8 : i / 4) * 8 + coords_.lane % 4 * 2 + i % 2;
  }

  __device__ __forceinline__ void apply_affines(WideSums& sums) const {
#pragma unroll
    for (int column = 0; column < 64; ++column) {
      if (column % 16 == 0 && (gated_ ? 2 : 4) * column >= outputs_) break;
      const int i = column / 2 * 4 + column % 2;
      const auto row =
          gpu::RowAffine::of(gemm_, tile_.expert, gated_ ? i / 4 % 2 : 0, first_output_ + output_of(i));
      row.apply(sums[i]);
      row.apply(sums[i + 2]);
    }
  }

  // Rounds gated outputs for the next GEMM. A tile's 128 are exactly one scale's worth.
  __device__ __forceinline__ void store_fp8(const WideSums& sums) const {
    uint32_t pairs[2][QuadRow::kPairs];
    float amax[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < QuadRow::kPairs; ++i)
        pairs[half][i] =
            8 * i < outputs_ ? gpu::pack_bf16(sums[8 * i + 2 * half], sums[8 * i + 2 * half + 1]) : 0;
      amax[half] = QuadRow{pairs[half]}.amax();
    }
    if (splits_rows(tile_)) share_amax(amax);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = 8 * half + coords_.lane / 4;
      const int64_t token = first_token_ + own;
      const gpu::Fp8Scale scale(amax[half]);
      QuadRow{pairs[half]}.store(scale,
                                 static_cast<uint8_t*>(gemm_.y.data) + token * gemm_.y.stride + first_output_,
                                 coords_.lane, own < tokens_ ? outputs_ : 0);
      if (own < tokens_ && coords_.lane % 4 == 0 && first_output_ % kScaleBlock == 0)
        gemm_.y.scales[token * ceil_div(gemm_.weights.rows, kScaleBlock) + tile_.row_tile] = scale.value;
    }
  }

  // The two warps that have the same tokens tell each other their largest outputs.
  __device__ __forceinline__ void share_amax(float (&amax)[2]) const {
    const auto slot_of = [&](int group) -> float2& {
      return shared_.amax[4 * group + coords_.warp][coords_.lane / 4];
    };
    if (coords_.lane % 4 == 0) slot_of(coords_.group) = {amax[0], amax[1]};
    ptx::named_barrier_sync<64>(GemmBarrier::warp_pair, coords_.warp);
    const float2 other = slot_of(1 - coords_.group);
    ptx::named_barrier_sync<64>(GemmBarrier::warp_pair, coords_.warp);
    amax[0] = fmaxf(amax[0], other.x);
    amax[1] = fmaxf(amax[1], other.y);
  }

  // TMA takes the outputs from shared memory, 64 at a time, while the warp goes on to its next tile. Runs of
  // 8 outputs are kApart sums from each other.
  template <int kApart>
  __device__ __forceinline__ void store_bf16(const CUtensorMap& map, const WideSums& sums) const {
    auto& boxes = shared_.boxes[4 * coords_.group + coords_.warp];
#pragma unroll
    for (int part = 0; part < 16 / kApart; ++part) {
      if (64 * part >= outputs_) break;
      auto& box = boxes[part % Memory::kBoxes];
      if (part == 0) ptx::tma_store_wait_read<0>();
      if (part >= Memory::kBoxes) ptx::tma_store_wait_read<Memory::kBoxes - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int run = (i / 2 * 4 + coords_.lane / 8) ^ coords_.lane % 8;
        store_matrices<false>(&box[i % 2 * 8 + coords_.lane % 8][8 * run],
                              sums + (8 * part + i / 2 * 4) * kApart + i % 2 * 2, kApart);
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      __syncwarp();
      if (ptx::elect_one()) {
        ptx::tma_store_3d(map, first_output_ + 64 * part, kWarpTokens - tokens_, first_token_ + tokens_,
                          ptx::shared_address(box));
      }
    }
  }

  __device__ __forceinline__ void store_one_by_one(const WideSums& sums) const {
    const Staging<C> staging(gemm_, tile_, coords_, shared_);
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      const int own = coords_.lane / 4 + i / 2 % 2 * 8;
      if (own < tokens_ && output_of(i) < outputs_ && !(gated_ && i / 4 % 2))
        staging.store_one(
            staging.index_of(first_token_ - tile_.first_token + own, first_output_ + output_of(i)), sums[i]);
    }
  }

  const gpu::Gemm& gemm_;
  gpu::Tile tile_;
  ThreadCoords coords_;
  Memory& shared_;
  bool gated_;
  int first_token_, tokens_;    // of this warp; it may have none
  int first_output_, outputs_;  // likewise
};

}  // namespace expertly::hopper
