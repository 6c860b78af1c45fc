// One warp's product of a strip of weights and the token.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/hopper/staging.cuh"
#include "backends/hopper/wgmma.cuh"

namespace expertly::hopper::gemv {

class Strip {
 public:
  __device__ Strip(const Part& part, Memory memory, int warp)
      : part_(part), memory_(memory), place_(part, warp) {
    const bool group_works = __any_sync(gpu::kAllLanes, Place(part, warp / 4 * 4 + lane() % 4).exists);
    steps_ = uniform(group_works ? part.steps : 0);
    stages_ = uniform(part.stages);
    stage_bytes_ = uniform(part.stage_bytes);
    full_ = uniform(static_cast<int>(offsetof(Header, full) + warp / 4 * sizeof(Header::full[0])));
    group_ring_ = uniform(place_.ring - warp % 4 * 2 * part.half_pitch);
    inputs_ = uniform(part.inputs);
    weight_scales_ = kept(part.weight_scales + place_.index * part.steps * sizeof(float4));
  }

  __device__ int slot() const { return place_.slot; }

  // The caller awaits the copies.
  __device__ __forceinline__ void fetch_scales() {
    if (!place_.exists) return;
    const Weights& weights = part_.gemm.weights;
    const int expert = place_.expert(part_, memory_.header());  // 0, if there is only one
    if (is_fp8(weights.format)) fetch_block_scales(weights, expert);
    if (!gpu::RowAffine::needed(part_.gemm)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      affines_[half] = gpu::RowAffine::of(part_.gemm, expert, weights.parts > 1 ? half : 0, output(half),
                                          gpu::expansion_factor(weights.format));
    }
  }

  // Calls store(output, row, value) for each of the strip's outputs; `row` counts within the strip.
  template <class Store>
  __device__ __forceinline__ void finish(const Store& store) const {
    if (steps_ == 0) return;
    float sums[4] = {};
    const bool one_row = part_.input_pitch == 1;
    switch (part_.gemm.weights.format) {
      case Format::bf16:
        if (!one_row) {
          multiply_bf16<kMaxSlots, 0>(sums);
        } else if (part_.overlaps) {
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
          multiply_fp8<kMaxSlots, 1>(sums);
        } else if (part_.overlaps && steps_ % 2 == 0) {
          multiply_fp8<1, 2>(sums);
        } else {
          multiply_fp8<1, 1>(sums);
        }
    }
    if (!place_.exists || lane() % 4 != column() / 2) return;
    float own[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own[half] = column() % 2 ? sums[2 * half + 1] : sums[2 * half];
      affines_[half].apply(own[half]);
    }
    with_activation(part_.gemm.activation,
                    [&](const auto& activate) { activate_pair(activate, own[0], own[1]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half < part_.strip_outputs && output(half) < part_.gemm.weights.rows)
        store(output(half), output(half) - place_.first_output, own[half]);
    }
  }

 private:
  __device__ static int lane() { return gpu::WarpTeam::rank(); }
  __device__ int column() const { return part_.gemm.x.repeated ? 0 : place_.slot; }
  __device__ int output(int half) const {
    return place_.first_output + lane() / 4 + (8 * half & part_.strip_outputs - 1);
  }
  __device__ Barrier& full(int stage) const { return memory_.at<Barrier>(full_)[stage]; }
  __device__ void release(int stage) const {
    memory_.at<Barrier>(full_ + sizeof(Header::full))[stage].arrive_as_warp(lane());
  }

  // For each block, those of the two halves.
  __device__ __forceinline__ void fetch_block_scales(const Weights& all, int expert) const {
    const int blocks = has_block_scales(all.format) ? all.cols / kScaleBlock : 0;
    const int matrix = expert * all.parts + (lane() & all.parts - 1);
    const float* from =
        all.scales + (matrix * ceil_div(all.rows, kScaleBlock) + place_.first_output / kScaleBlock) * blocks;
#pragma unroll 1
    for (int i = lane(); i < 4 * steps_; i += 32) {
      float* to = memory_.at<float>(weight_scales_) + i;
      if (i / 2 < blocks) {
        gpu::copy4_async(gpu::shared_address(to), from + i / 2, true);
      } else {
        *to = 1;
      }
    }
  }

  // wgmma's descriptors for a stage, whose instruction i takes the next 32 bytes of every row.
  template <int kRows>
  struct Operands {
    SharedTile weights;
    InterleavedTile<kRows> inputs;

    __device__ uint64_t a(int i) const {
      return weights.at(i / kStepsInBlock * 8 * kBlockBytes + i % kStepsInBlock * 32);
    }
    __device__ uint64_t b(int i) const { return inputs.at(2 * i); }
  };

  template <int kRows>
  __device__ Operands<kRows> operands(int step, int stage) const {
    return {SharedTile(memory_.at<uint8_t>(group_ring_ + stage * stage_bytes_), half_pitch(Format::bf16)),
            InterleavedTile<kRows>(memory_.at<uint8_t>(inputs_ + step * 2 * kBlockBytes * kRows))};
  }

  // With a lag, the tensor cores work on one stage while the warp prepares the next.
  template <int kRows, int kLag>
  __device__ __forceinline__ void multiply_bf16(float* sums) const {
    Turn turn;
    wgmma_await<8>(sums, [&] {
#pragma unroll 1
      for (int step = 0, earlier = 0; step < steps_; ++step, earlier = turn.stage, turn.advance(stages_)) {
        full(turn.stage).wait(turn.parity);
        const auto own = operands<kRows>(step, turn.stage);
        wgmma_start([&] {
#pragma unroll
          for (int i = 0; i < 2 * kStepsInBlock; ++i) Wgmma<8>::bf16(sums, own.a(i), own.b(i));
        });
        wgmma_wait<kLag>();
        if (step >= kLag) release(kLag ? earlier : turn.stage);
      }
    });
  }

  template <int kRows, int kAtOnce>
  __device__ __forceinline__ void multiply_fp8(float* sums) const {
    const int input_scales = kept(part_.input_scales + column() * steps_ * sizeof(float2));
    Turn turn;
#pragma unroll 1
    for (int step = 0; step < steps_; step += kAtOnce) {
      int stages[kAtOnce];
#pragma unroll
      for (int& stage : stages) {
        full(stage = turn.stage).wait(turn.parity);
        turn.advance(stages_);
      }
      float partial[kAtOnce][2][4];
      float4 scales[kAtOnce];
      wgmma_await<16 * kAtOnce>(partial[0][0], [&] {
        wgmma_start([&] {
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            const auto own = operands<kRows>(step + j, stages[j]);
#pragma unroll
            for (int i = 0; i < 2 * kStepsInBlock; ++i) {
              const int which = i % 2 * kStepsInBlock + i / 2;
              Wgmma<8>::fp8(partial[j][i % 2], own.a(which), own.b(which), i > 1);
            }
          }
        });
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          const float4 weight = place_.exists ? memory_.at<float4>(weight_scales_)[step + j] : float4{};
          const float2 input = memory_.at<float2>(input_scales)[step + j];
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
    const int pitch = uniform(part_.input_pitch);
    const uint4* inputs = memory_.at<uint4>(inputs_) + lane() / 8 * pitch + lane() % 8;
    const uint8_t* weights = memory_.at<uint8_t>(place_.ring);
    Turn turn;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, inputs += kBlocks * 8 * pitch, turn.advance(stages_)) {
      full(turn.stage).wait(turn.parity);
      if (place_.exists) {
        const auto multiply = [&](int block, const auto& fragments) {
          gpu::multiply_block(sums, fragments,
                              [&](int half) { return inputs + (2 * block + half) * 4 * pitch; });
        };
        gpu::expand_blocks<kFormat, kBlocks>(weights + turn.stage * stage_bytes_, half_pitch(kFormat), lane(),
                                             multiply);
      }
      release(turn.stage);
    }
  }

  const Part& part_;
  Memory memory_;
  Place place_;
  int steps_;  // 0 if the whole warpgroup is idle
  int stages_, stage_bytes_;
  int full_, group_ring_, inputs_, weight_scales_;  // places in shared memory
  gpu::RowAffine affines_[2] = {{1, -0.0F}, {1, -0.0F}};
};

}  // namespace expertly::hopper::gemv
