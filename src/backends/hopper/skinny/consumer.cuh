// A consumer warp: it multiplies its strip in each round of tiles, and stores the result.
#pragma once

#include "backends/hopper/skinny/mainloop.cuh"
#include "backends/hopper/staging.cuh"

namespace expertly::hopper::skinny {

template <class Formats>
class Consumer {
 public:
  __device__ Consumer(const Problem& problem, SharedMemory memory, int warp)
      : problem_(problem), mainloop_(problem, memory, warp) {}

  // Starts to fetch the scales and the bias for the first rounds. It reads only weights.
  __device__ __forceinline__ void prepare(const Segment& segment) {
#pragma unroll 1
    for (int round = 0; round < 2; ++round)
      mainloop_.fetch_block_scales(segment, mainloop_.group() + round * kGroups);
    fetch_affines(segment, mainloop_.group());
  }

  __device__ __forceinline__ void multiply(const Segment& segment) {
#pragma unroll 1
    for (int first = 0; first < segment.tiles; first += kGroups) {
      const int groups = ::min(kGroups, segment.tiles - first);
      if (const int index = first + mainloop_.group(); index < segment.tiles) {
        float sums[kMaxBandTokens / 2] = {};
        mainloop_.multiply(segment.tile(index), index, groups, round_stage_, sums);
        // The loop has no registers to keep the tile in.
        if (mainloop_.strip() < problem_.tile_strips) store(segment, segment.tile(index), sums);
        mainloop_.fetch_block_scales(segment, index + 2 * kGroups);
        fetch_affines(segment, index + kGroups);
      }
      const int end = round_stage_ + groups * problem_.k_tiles;
      round_stage_ = uniform(end - small_quotient(end, problem_.stages) * problem_.stages);
    }
  }

 private:
  __device__ const Weights& weights() const { return problem_.gemm.weights; }
  __device__ bool gated() const { return weights().parts > 1; }

  // A strip's 16 rows are 16 outputs, or the gate and up rows of 8.
  __device__ int output(const Tile& tile, int half) const {
    return tile.first_output + (gated() ? 8 * mainloop_.strip() : 16 * mainloop_.strip() + 8 * half) +
           (lane() >> 2);
  }

  __device__ __forceinline__ void fetch_affines(const Segment& segment, int index) {
    if (!problem_.has_affines || index >= segment.tiles) return;
    const Tile tile = segment.tile(index);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      affines_[half] = gpu::RowAffine::stored(weights(), tile.expert, gated() ? half : 0, output(tile, half));
    }
  }

  __device__ __forceinline__ void store(const Segment& segment, const Tile& tile, const float* sums) const {
    const gpu::Gemm& gemm = problem_.gemm;
    const float factor = gemm.scale * gpu::expansion_factor(weights().format);
    const gpu::RowAffine affines[2] = {affines_[0].times(factor), affines_[1].times(factor)};
    // A thread has two neighbouring tokens of each eight.
#pragma unroll 1
    for (int first = 0; first < tile.tokens; first += 8) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) affines[i / 2].apply(own[i] = first == 0 ? sums[i] : sums[4 + i]);
      if (gemm.activation.kind != Activation::Kind::identity) {
        with_activation(gemm.activation, [&](const auto& activate) {
          activate_pair(activate, own[0], own[2]);
          activate_pair(activate, own[1], own[3]);
        });
      }
      const int token = first + (lane() & 3) * 2;
      const auto stride = static_cast<uint32_t>(gemm.y.stride);
      const uint32_t starts[2] = {segment.y_row(tile.first_column + token) * stride,
                                  segment.y_row(tile.first_column + token + 1) * stride};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = output(tile, i / 2);
        const bool wanted = (token + i % 2 < tile.tokens) & (at < weights().rows) & (i < 2 || !gated());
        const bool wide = gemm.y.dtype == DType::f32;
        if (wanted & wide) static_cast<float*>(gemm.y.data)[starts[i % 2] + at] = own[i];
        if (wanted & !wide)
          static_cast<__nv_bfloat16*>(gemm.y.data)[starts[i % 2] + at] = __float2bfloat16(own[i]);
      }
    }
  }

  const Problem& problem_;
  Mainloop<Formats> mainloop_;
  int round_stage_ = 0;  // where this round begins in the ring
  gpu::RowAffine affines_[2] = {{1, -0.0F}, {1, -0.0F}};
};

}  // namespace expertly::hopper::skinny
