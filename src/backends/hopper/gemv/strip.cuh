// A consumer warp's GEMV of one strip of weights.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/hopper/staging.cuh"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper::gemv {

class Strip {
 public:
  __device__ Strip(const Problem& problem, SharedMemory memory, int warp)
      : problem_(problem), memory_(memory), coords_(problem, warp) {
    const bool group_works =
        __any_sync(gpu::kAllLanes, StripCoords(problem, warp / 4 * 4 + lane() % 4).exists);
    k_tiles_ = uniform(group_works ? problem.k_tiles : 0);
    stages_ = uniform(problem.stages);
    stage_bytes_ = uniform(problem.stage_bytes);
    full_ = uniform(static_cast<int>(offsetof(Header, full) + warp / 4 * sizeof(Header::full[0])));
    group_ring_ = uniform(coords_.ring - warp % 4 * 2 * problem.half_pitch);
    inputs_ = uniform(problem.inputs);
    weight_scales_ = ptx::opaque(problem.weight_scales + coords_.index * problem.k_tiles * sizeof(float4));
  }

  __device__ int choice() const { return coords_.choice; }

  // Starts to fetch the strip's scales and bias. The caller waits for the copies.
  __device__ __forceinline__ void fetch_scales() {
    if (!coords_.exists) return;
    const Weights& weights = problem_.gemm.weights;
    const int expert = coords_.expert(problem_, memory_.header());  // 0, if there is only one
    if (is_fp8(weights.format)) fetch_block_scales(weights, expert);
    if (!problem_.gemm.has_affines()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      affines_[half] = gpu::RowAffine::of(problem_.gemm, expert, weights.parts > 1 ? half : 0, output(half),
                                          gpu::expansion_factor(weights.format));
    }
  }

  // Calls store(output, row, value) for each of the strip's outputs; `row` counts within the strip.
  template <class Store>
  __device__ __forceinline__ void finish(const Store& store) const {
    if (k_tiles_ == 0) return;
    float sums[4] = {};
    const bool one_row = problem_.input_pitch == 1;
    switch (problem_.gemm.weights.format) {
      case Format::bf16:
        if (!one_row) {
          multiply_bf16<kMaxChoices, 0>(sums);
        } else if (problem_.overlaps) {
          multiply_bf16<1, 1>(sums);
        } else {
          multiply_bf16<1, 0>(sums);
        }
        break;
      case Format::nvfp4: multiply_four_bit<Format::nvfp4>(sums); break;
      case Format::mxfp4: multiply_four_bit<Format::mxfp4>(sums); break;
      case Format::int4: multiply_four_bit<Format::int4>(sums); break;
      default:
        if (!one_row) {
          multiply_fp8<kMaxChoices, 1>(sums);
        } else if (problem_.overlaps && k_tiles_ % 2 == 0) {
          multiply_fp8<1, 2>(sums);
        } else {
          multiply_fp8<1, 1>(sums);
        }
    }
    if (!coords_.exists || lane() % 4 != column() / 2) return;
    float own[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own[half] = column() % 2 ? sums[2 * half + 1] : sums[2 * half];
      affines_[half].apply(own[half]);
    }
    with_activation(problem_.gemm.activation,
                    [&](const auto& activate) { activate_pair(activate, own[0], own[1]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half < problem_.strip_outputs && output(half) < problem_.gemm.weights.rows)
        store(output(half), output(half) - coords_.first_output, own[half]);
    }
  }

 private:
  __device__ static int lane() { return gpu::WarpTeam::rank(); }
  __device__ int column() const { return problem_.input_pitch == 1 ? 0 : coords_.choice; }
  __device__ int output(int half) const {
    return coords_.first_output + lane() / 4 + (8 * half & problem_.strip_outputs - 1);
  }
  __device__ Barrier& full(int stage) const { return memory_.at<Barrier>(full_)[stage]; }
  __device__ void release(int stage) const {
    memory_.at<Barrier>(full_ + sizeof(Header::full))[stage].arrive_as_warp(lane());
  }

  // Fetches the FP8 scales of the strip's two halves, for each block of columns.
  __device__ __forceinline__ void fetch_block_scales(const Weights& all, int expert) const {
    const int blocks = has_block_scales(all.format) ? all.cols / kScaleBlock : 0;
    const int matrix = expert * all.parts + (lane() & all.parts - 1);
    const float* from =
        all.scales + (matrix * ceil_div(all.rows, kScaleBlock) + coords_.first_output / kScaleBlock) * blocks;
#pragma unroll 1
    for (int i = lane(); i < 4 * k_tiles_; i += 32) {
      float* to = memory_.at<float>(weight_scales_) + i;
      if (i / 2 < blocks) {
        ptx::cp_async4(ptx::shared_address(to), from + i / 2, true);
      } else {
        *to = 1;
      }
    }
  }

  // wgmma's descriptors for a stage, whose instruction i takes the next 32 bytes of every row.
  template <int kRows>
  struct Operands {
    ptx::SharedTile weights;
    ptx::InterleavedTile<kRows> inputs;

    __device__ uint64_t a(int i) const {
      return weights.at(i / kMmasInBlock * 8 * kBlockBytes + i % kMmasInBlock * 32);
    }
    __device__ uint64_t b(int i) const { return inputs.at(2 * i); }
  };

  template <int kRows>
  __device__ Operands<kRows> operands(int k_tile, int stage) const {
    return {
        ptx::SharedTile(memory_.at<uint8_t>(group_ring_ + stage * stage_bytes_), half_pitch(Format::bf16)),
        ptx::InterleavedTile<kRows>(memory_.at<uint8_t>(inputs_ + k_tile * 2 * kBlockBytes * kRows))};
  }

  // With a lag, the tensor cores work on one stage while the warp prepares the next.
  template <int kRows, int kLag>
  __device__ __forceinline__ void multiply_bf16(float* sums) const {
    RingCursor cursor;
    ptx::wgmma_await<8>(sums, [&] {
#pragma unroll 1
      for (int k_tile = 0, earlier = 0; k_tile < k_tiles_;
           ++k_tile, earlier = cursor.stage, cursor.advance(stages_)) {
        full(cursor.stage).wait(cursor.parity);
        const auto own = operands<kRows>(k_tile, cursor.stage);
        ptx::wgmma_start([&] {
#pragma unroll
          for (int i = 0; i < 2 * kMmasInBlock; ++i) ptx::Wgmma<8>::bf16(sums, own.a(i), own.b(i));
        });
        ptx::wgmma_wait<kLag>();
        if (k_tile >= kLag) release(kLag ? earlier : cursor.stage);
      }
    });
  }

  template <int kRows, int kAtOnce>
  __device__ __forceinline__ void multiply_fp8(float* sums) const {
    const int input_scales = ptx::opaque(problem_.input_scales + column() * k_tiles_ * sizeof(float2));
    RingCursor cursor;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_; k_tile += kAtOnce) {
      int stages[kAtOnce];
#pragma unroll
      for (int& stage : stages) {
        full(stage = cursor.stage).wait(cursor.parity);
        cursor.advance(stages_);
      }
      float partial[kAtOnce][2][4];
      float4 scales[kAtOnce];
      ptx::wgmma_await<16 * kAtOnce>(partial[0][0], [&] {
        ptx::wgmma_start([&] {
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            const auto own = operands<kRows>(k_tile + j, stages[j]);
#pragma unroll
            for (int i = 0; i < 2 * kMmasInBlock; ++i) {
              const int which = i % 2 * kMmasInBlock + i / 2;
              ptx::Wgmma<8>::fp8(partial[j][i % 2], own.a(which), own.b(which), i > 1);
            }
          }
        });
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          const float4 weight = coords_.exists ? memory_.at<float4>(weight_scales_)[k_tile + j] : float4{};
          const float2 input = memory_.at<float2>(input_scales)[k_tile + j];
          scales[j] = {weight.x * input.x, weight.y * input.x, weight.z * input.y, weight.w * input.y};
        }
      });
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        release(stages[j]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[i] = fmaf(partial[j][0][i], i < 2 ? scales[j].x : scales[j].y, sums[i]);
          sums[i] = fmaf(partial[j][1][i], i < 2 ? scales[j].z : scales[j].w, sums[i]);
        }
      }
    }
  }

  // mma.sync gives wgmma's bits, and needs no wait before the next fragments are expanded.
  template <Format kFormat>
  __device__ __forceinline__ void multiply_four_bit(float (&sums)[4]) const {
    constexpr int kBlocks = stage_blocks(kFormat);
    const int pitch = uniform(problem_.input_pitch);
    const uint4* inputs = memory_.at<uint4>(inputs_) + lane() / 8 * pitch + lane() % 8;
    const uint8_t* weights = memory_.at<uint8_t>(coords_.ring);
    RingCursor cursor;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_;
         ++k_tile, inputs += kBlocks * 8 * pitch, cursor.advance(stages_)) {
      full(cursor.stage).wait(cursor.parity);
      if (coords_.exists) {
        const auto multiply = [&](int block, const auto& fragments) {
          gpu::multiply_block(sums, fragments,
                              [&](int half) { return inputs + (2 * block + half) * 4 * pitch; });
        };
        gpu::expand_blocks<kFormat, kBlocks>(weights + cursor.stage * stage_bytes_, half_pitch(kFormat),
                                             lane(), multiply);
      }
      release(cursor.stage);
    }
  }

  const Problem& problem_;
  SharedMemory memory_;
  StripCoords coords_;
  int k_tiles_;  // 0 if the whole warpgroup is idle
  int stages_, stage_bytes_;
  int full_, group_ring_, inputs_, weight_scales_;  // offsets in shared memory
  gpu::RowAffine affines_[2] = {{1, -0.0F}, {1, -0.0F}};
};

}  // namespace expertly::hopper::gemv
