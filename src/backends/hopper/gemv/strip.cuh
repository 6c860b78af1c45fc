// A consumer warp's GEMV of one strip of weights.
#pragma once

#include "backends/cuda/row_affine.cuh"
#include "backends/hopper/four_bit.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/hopper/tokens.cuh"
#include "backends/hopper/variants.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper::gemv {

template <class Formats>
class Strip {
 public:
  __device__ Strip(const Problem& problem, SharedMemory memory, int warp)
      : problem_(problem),
        memory_(memory),
        warp_(warp),
        strip_(problem.strip_of(warp)),
        runs_{{problem, strip_, 0}, {problem, strip_, 1}} {}

  __device__ const Run& run(int half) const { return runs_[half]; }

  __device__ bool group_works() const {
    // The shared expert's strips may start within a warpgroup.
    return Run(problem_, ::max(problem_.strip_of(warp_ / 4 * 4), 0), 0).exists;
  }

  // Starts to fetch the strip's scales and bias, once the experts are chosen.
  __device__ __forceinline__ void fetch_scales() {
    if (!works()) return;
    const Weights& weights = problem_.gemm.weights;
    if (Formats::is_fp8(weights.format)) fetch_block_scales(weights, Run(problem_, strip_, lane() % 2));
    if (!problem_.gemm.has_affines()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run& run = runs_[half];
      affines_[half] = gpu::RowAffine::stored(weights, expert_of(run), run.part, run.output());
    }
  }

  // Whether this thread ends up with a result of the run.
  __device__ bool has_output(const Run& run) const {
    return run.exists && lane() % 4 == column_of(run) / 2 && run.output() < problem_.gemm.weights.rows;
  }

  // Gives a result for each half. The whole warpgroup must call.
  __device__ __forceinline__ void multiply(float (&results)[2]) const {
    float sums[4] = {};
    const Format format = problem_.gemm.weights.format;
    Formats::visit(format, [&]<Format kFormat> {
      if constexpr (kFormat == Format::fp8) {
        multiply_fp8(sums);
      } else if constexpr (kFormat == Format::bf16) {
        multiply_bf16(sums);
      } else {
        multiply_four_bit<kFormat>(sums);
      }
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      results[half] = column_of(runs_[half]) % 2 ? sums[2 * half + 1] : sums[2 * half];
      affines_[half].times(problem_.gemm.scale * gpu::expansion_factor(format)).apply(results[half]);
    }
  }

 private:
  __device__ bool works() const { return runs_[0].exists; }
  __device__ int column_of(const Run& run) const { return problem_.input_rows == 1 ? 0 : run.choice; }
  __device__ StagedTokens<> tokens() const { return {memory_, problem_.tokens}; }
  // The shared expert's warps do not wait for the ids.
  __device__ int expert_of(const Run& run) const {
    return problem_.gemm.weights.experts > 1 ? nearest_expert(problem_, memory_.header().ids[run.choice]) : 0;
  }

  __device__ void acquire(RingCursor cursor) const {
    memory_.full(warp_ / 4, cursor.stage).wait(cursor.parity);
  }
  __device__ void release(int stage) const { memory_.empty(warp_ / 4, stage).arrive_as_warp(lane()); }
  __device__ const uint8_t* weights_in(int stage, int strip) const {
    return memory_.at<uint8_t>(problem_.ring + stage * problem_.stage_bytes +
                               strip * 2 * problem_.half_pitch);
  }

  // For each stage, the FP8 scales of its first block's two halves, and then of its second block's. An idle
  // warp reads a neighbour's.
  __device__ float4* block_scales() const {
    const int index = ::min(::max(warp_ - problem_.first_warp, 0), problem_.warps - 1);
    return memory_.at<float4>(problem_.weight_scales) + index * problem_.k_tiles;
  }

  __device__ __forceinline__ void fetch_block_scales(const Weights& all, const Run& run) const {
    const uint32_t blocks = has_block_scales(all.format) && run.exists ? all.cols / kScaleBlock : 0;
    const uint32_t row = (expert_of(run) * all.parts + run.part) * ceil_div<uint32_t>(all.rows, kScaleBlock) +
                         static_cast<uint32_t>(run.first_output) / kScaleBlock;
#pragma unroll 1
    for (uint32_t i = lane(); i < 4 * problem_.k_tiles; i += 32) {
      float* to = &block_scales()->x + i;
      if (i / 2 < blocks) {
        ptx::cp_async4(ptx::shared_address(to), all.scales + (row * blocks + i / 2), true);
      } else {
        *to = 1;
      }
    }
  }

  // wgmma's descriptors for a stage, whose instruction i takes the next 32 bytes of every row.
  struct Operands {
    ptx::SharedTile weights;
    ptx::InterleavedRows inputs;

    __device__ uint64_t a(int i) const {
      return weights.at(i / kMmasInBlock * 8 * kBlockBytes + i % kMmasInBlock * 32);
    }
    __device__ uint64_t b(int i) const { return inputs.at(2 * i); }
  };

  // A group's strips are consecutive, as only four-bit problems spare a scheduler.
  __device__ Operands operands(int k_tile, int stage) const {
    return {ptx::SharedTile(weights_in(stage, strip_ - warp_ % 4), half_pitch(Format::bf16)),
            ptx::InterleavedRows(tokens().piece(0, 16 * k_tile), problem_.tokens.columns)};
  }

  __device__ __forceinline__ void multiply_bf16(float* sums) const {
    RingCursor cursor;
#pragma unroll 1
    for (int k_tile = 0; k_tile < problem_.k_tiles; ++k_tile, cursor.advance(problem_.stages)) {
      const Operands own = operands(k_tile, cursor.stage);
      acquire(cursor);
      ptx::wgmma_batch<8>(sums, [&] {
#pragma unroll
        for (int i = 0; i < 2 * kMmasInBlock; ++i) ptx::Wgmma<8>::bf16(sums, own.a(i), own.b(i));
      });
      release(cursor.stage);
    }
  }

  __device__ __forceinline__ void multiply_fp8(float* sums) const {
    ptx::cp_async_wait_all();
    __syncwarp();
    RingCursor cursor;
#pragma unroll 1
    for (int k_tile = 0; k_tile < problem_.k_tiles; ++k_tile, cursor.advance(problem_.stages)) {
      const Operands own = operands(k_tile, cursor.stage);
      float partials[2][4], scales[2][2];
      acquire(cursor);
      ptx::wgmma_await<16>(partials[0], [&] {
        ptx::wgmma_start([&] {
#pragma unroll
          for (int i = 0; i < 2 * kMmasInBlock; ++i) {
            const int which = i % 2 * kMmasInBlock + i / 2;
            ptx::Wgmma<8>::fp8(partials[i % 2], own.a(which), own.b(which), i > 1);
          }
        });
        const float4 of_rows = block_scales()[k_tile];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float2 of_token = *tokens().scales(column_of(runs_[half]), k_tile);
          scales[0][half] = (half ? of_rows.y : of_rows.x) * of_token.x;
          scales[1][half] = (half ? of_rows.w : of_rows.z) * of_token.y;
        }
      });
      release(cursor.stage);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[i % 4] = fmaf(partials[i / 4][i % 4], scales[i / 4][i % 4 / 2], sums[i % 4]);
    }
  }

  struct Stage {
    const Strip& strip;
    RingCursor cursor;

    __device__ const uint8_t* atoms() const { return strip.weights_in(cursor.stage, strip.strip_); }
    __device__ Barrier& full() const { return strip.memory_.full(strip.warp_ / 4, cursor.stage); }
    __device__ Barrier& empty() const { return strip.memory_.empty(strip.warp_ / 4, cursor.stage); }
    __device__ uint32_t parity() const { return cursor.parity; }
    __device__ void advance() { cursor.advance(strip.problem_.stages); }
  };

  template <Format kFormat>
  __device__ __forceinline__ void multiply_four_bit(float (&sums)[4]) const {
    if (works()) {
      return hopper::multiply_four_bit<kFormat>(Stage{*this}, problem_.k_tiles, half_pitch(kFormat),
                                                tokens().piece(lane() % 8, lane() / 8),
                                                problem_.tokens.columns, sums);
    }
    RingCursor cursor;
#pragma unroll 1
    for (int k_tile = problem_.stages; k_tile < problem_.k_tiles; ++k_tile, cursor.advance(problem_.stages)) {
      acquire(cursor);
      release(cursor.stage);
    }
  }

  const Problem& problem_;
  SharedMemory memory_;
  int warp_;
  int strip_;
  Run runs_[2];
  gpu::RowAffine affines_[2] = {{1, -0.0F}, {1, -0.0F}};
};

}  // namespace expertly::hopper::gemv
