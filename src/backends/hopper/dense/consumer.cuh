// The consumer warps, in each family of formats.
#pragma once

#include "backends/hopper/dense/inputs.cuh"
#include "backends/hopper/dense/outputs.cuh"
#include "backends/hopper/four_bit.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper::dense {

// BF16 and four-bit sums are one chain along the row, so each warp has a strip of the round.
template <Format kFormat>
class ChainConsumer {
 public:
  static constexpr bool kExpands = false;
  EX_HD static bool serves(const Problem& problem) {
    return problem.gemm.weights.format == kFormat && !problem.expands();
  }

  __device__ explicit ChainConsumer(const Block& block) : block_(block), warp_(block.warp) {}

  __device__ __forceinline__ void run(const NormOp& norm) const {
    const Share& share = block_.share;
    Outputs<2> outputs = outputs_of(0);
    stage_inputs<false>(block_, norm);
    if ((kFormat == Format::bf16 ? warp_ / 4 * 4 : warp_) >= share.round_strips) return;
#pragma unroll 1
    for (int first = 0, stage = 0;; stage += k_tiles()) {
      float sums[4] = {};
      if constexpr (kFormat == Format::bf16) {
        block_.problem.gemm.by_slices ? multiply_by_slices(stage, sums) : multiply_bf16(stage, sums);
      } else {
        multiply_four_bit<kFormat>(Stage{block_, stage}, k_tiles(), half_pitch(kFormat),
                                   block_.staged().piece(lane() % 8, lane() / 8),
                                   block_.problem.tokens.columns, sums);
      }
      outputs.store(block_.problem.gemm, sums);
      first += share.round_strips;
      if (first >= share.strips) return;
      outputs = outputs_of(first);
    }
  }

 private:
  __device__ int k_tiles() const { return block_.problem.k_tiles.size(); }

  __device__ Outputs<2> outputs_of(int first) const {
    return {block_, warp_ < block_.share.round_strips ? first + warp_ : block_.share.strips, lane() / 4,
            lane() % 4 * 2};
  }

  // Starts to add the stage at this place in the ring, and moves `inputs` past it.
  __device__ __forceinline__ void start_bf16(int place, ptx::InterleavedRows& inputs, float* sums) const {
    constexpr int kHalf = half_pitch(Format::bf16);
    const ptx::SharedTile weights(block_.weights_at(place) + warp_ / 4 * 8 * kHalf, kHalf);
    ptx::wgmma_start([&] {
#pragma unroll
      for (int i = 0; i < kTileBlocks * kMmasInBlock; ++i) {
        ptx::Wgmma<8>::bf16(sums, weights.at(i / kMmasInBlock * 8 * kBlockBytes + i % kMmasInBlock * 32),
                            inputs.at(2 * i));
      }
    });
    inputs.address += 2 * kTileBlocks * kMmasInBlock * inputs.count;
  }

  __device__ __forceinline__ void multiply_by_slices(int first_stage, float* sums) const {
    static_assert(kTileBlocks == kSliceBlocks);
    ptx::InterleavedRows inputs(block_.staged().piece(0, 0), block_.problem.tokens.columns);
#pragma unroll 1
    for (int stage = first_stage; stage < first_stage + k_tiles(); ++stage) {
      float slice[4] = {};
      block_.acquire(stage);
      ptx::wgmma_await<8>(slice, [&] { start_bf16(block_.share.stages.remainder(stage), inputs, slice); });
      block_.empty(stage).arrive_if(lane() == 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += slice[i];
    }
  }

  // The tensor cores work on one stage while the warps prepare the next.
  __device__ __forceinline__ void multiply_bf16(int first_stage, float* sums) const {
    ptx::InterleavedRows inputs(block_.staged().piece(0, 0), block_.problem.tokens.columns);
    const int last_stage = first_stage + k_tiles() - 1;
    ptx::wgmma_await<8>(sums, [&] {
      int stage = first_stage, place = block_.share.stages.remainder(stage);
      bool has_come = false;  // a look at a barrier takes 70 cycles, so it is made a stage ahead
#pragma unroll 1
      do {
        if (!has_come) block_.acquire(stage);
        has_come = block_.full(stage + 1).has_ended(Block::parity(stage + 1));
        start_bf16(place, inputs, sums);
        place = place + 1 == block_.share.stages.size() ? 0 : place + 1;
        ptx::wgmma_wait<1>();
        block_.empty(stage - 1).arrive_if(lane() == 0 && stage > first_stage);
      } while (stage++ < last_stage);
    });
    block_.empty(last_stage).arrive_if(lane() == 0);
  }

  struct Stage {
    const Block& block;
    int number;

    __device__ const uint8_t* atoms() const {
      return block.weights_in(number) + block.warp * 2 * half_pitch(kFormat);
    }
    __device__ Barrier& full() const { return block.full(number); }
    __device__ Barrier& empty() const { return block.empty(number); }
    __device__ uint32_t parity() const { return Block::parity(number); }
    __device__ void advance() { ++number; }
  };

  const Block& block_;
  int warp_;
};

// Each block of 128 FP8 columns has its own scales, so its sums need no others. The warpgroups take the
// stages by turns and leave those sums in shared memory, and then a thread for each row and token adds them
// in order.
template <int kTokens>
class Fp8Consumer {
 public:
  static constexpr bool kExpands = false;
  EX_HD static bool serves(const Problem& problem) {
    return is_fp8(problem.ring_format) && problem.tokens.columns == kTokens;
  }

  __device__ explicit Fp8Consumer(const Block& block) : block_(block), warp_(block.warp) {}

  __device__ __forceinline__ void run(const NormOp& norm) const {
    const Share& share = block_.share;
    Outputs<1> outputs = outputs_of(0);
    stage_inputs<true>(block_, norm);
#pragma unroll 1
    for (int first = 0, stage = warp_ / 4;;) {
      const int strips = ::min(share.round_strips, share.strips - first);
      multiply(stage, first * k_tiles().size(), (first + strips) * k_tiles().size());
      sync_consumers();
      if (const Place own; own.strip < strips) {
        float sums[2] = {};
        add_partials(first, own, sums);
        outputs.store(block_.problem.gemm, sums);
      }
      first += strips;
      if (first == share.strips) [[likely]]
        return;
      outputs = outputs_of(first);
      sync_consumers();
    }
  }

 private:
  // Whose sums this thread adds. The strip counts within the round.
  struct Place {
    int strip, row, token;

    __device__ Place() {
      const uint32_t own = ptx::opaque(threadIdx.x);  // else it would keep three registers
      strip = static_cast<int>(own / kTokens / 8);
      row = static_cast<int>(own / kTokens % 8);
      token = static_cast<int>(own % kTokens);
    }
  };

  __device__ const Divisor& k_tiles() const { return block_.problem.k_tiles; }
  __device__ Outputs<1> outputs_of(int first) const {
    const Place own;
    return {block_, first + own.strip, own.row, own.token};
  }

  // The sums that a warp makes of a stage, for each row and token: two blocks of one half. They are numbered
  // through the round, by stage and then by warp.
  __device__ float2* partials(int index) const {
    return block_.at<float2>(block_.problem.partials + index * block_.problem.partials_pitch);
  }

  // An instruction takes as long for one strip as for four. So its eight runs of rows are the four blocks of
  // each half, and its columns those blocks of the tokens. Each lane keeps the products that belong together.
  // This takes the warpgroup's stages of the round, from `next` on, in batches that share a wait
  // unless the ring needs their places back.
  __device__ __forceinline__ void multiply(int& next, int begin, int end) const {
    constexpr int kBatch = kMaxTokens / kTokens, kWidth = kTileBlocks * kTokens;
#pragma unroll 1
    while (next < end) {
      const int last = ::min(end, next + kGroups * (block_.share.is_resident ? kBatch : 1)) - 1;
      float sums[kBatch][kWidth / 2] = {};
      ptx::wgmma_await<kBatch * kWidth>(sums[0], [&] {
#pragma unroll
        for (int j = 0, stage = next; j < kBatch; ++j, stage += kGroups) {
          if (j > 0 && stage > last) break;
          const ptx::SharedTile weights(block_.weights_in(stage));
          const ptx::SharedTile inputs(block_.staged<true>().piece(0, 0) +
                                       k_tiles().remainder(stage) * 8 * kWidth);
          block_.acquire(stage);
          ptx::wgmma_start([&] {
#pragma unroll
            for (int i = 0; i < kMmasInBlock; ++i)
              ptx::Wgmma<kWidth>::fp8(sums[j], weights.at(32 * i), inputs.at(32 * i), i > 0);
          });
        }
      });
      const int lane = gpu::opaque_lane();
#pragma unroll
      for (int j = 0; j < kBatch; ++j, next += kGroups) {
        if (j > 0 && next > last) break;
        block_.empty(next).arrive_if(lane == 0);
        float2* to = partials(4 * (next - begin) + warp_ % 4) + lane / 4 * kTokens + lane % 4 / 2;
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
          if (lane % 2 == warp_ % 2) to[2 * i] = {sums[j][4 * i], sums[j][4 * i + 3]};
        }
      }
    }
  }

  __device__ __forceinline__ void add_partials(int first, const Place& own, float (&sums)[2]) const {
    const int pitch = block_.problem.partials_pitch / static_cast<int>(sizeof(float2));
    const float2* of_token = block_.staged<true>().scales(own.token, 0);
    const float4* of_rows = block_.weight_scales(first + own.strip, 0, 0);
    const float2* next = partials(4 * own.strip * k_tiles().size()) + own.row * kTokens + own.token;
#pragma unroll 4
    for (int k_tile = 0; k_tile < k_tiles().size(); ++k_tile, of_token += 2 * kTokens) {
#pragma unroll
      for (int half = 0; half < 2; ++half, ++of_rows, next += 2 * pitch) {
        const float4 of_row = *of_rows;
        const float2 low = next[0], high = next[pitch];
        sums[half] = fmaf(low.x, of_row.x * of_token[0].x, sums[half]);
        sums[half] = fmaf(low.y, of_row.y * of_token[0].y, sums[half]);
        sums[half] = fmaf(high.x, of_row.z * of_token[kTokens].x, sums[half]);
        sums[half] = fmaf(high.y, of_row.w * of_token[kTokens].y, sums[half]);
      }
    }
  }

  const Block& block_;
  int warp_;
};

}  // namespace expertly::hopper::dense
