// The consumer warps, in each family of formats.
#pragma once

#include "backends/hopper/dense/inputs.cuh"
#include "backends/hopper/dense/outputs.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper::dense {

// BF16 and four-bit sums are one chain along the row, so each warp has a strip of the round.
template <Format kFormat>
class ChainConsumer {
 public:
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
        multiply_bf16(stage, sums);
      } else {
        multiply_four_bit(stage, sums);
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

  // The tensor cores work on one stage while the warps prepare the next.
  __device__ __forceinline__ void multiply_bf16(int first_stage, float* sums) const {
    constexpr int kHalf = half_pitch(Format::bf16);
    ptx::InterleavedRows inputs(block_.staged().piece(0, 0), block_.problem.tokens.columns);
    const int last_stage = first_stage + k_tiles() - 1;
    ptx::wgmma_await<8>(sums, [&] {
      int stage = first_stage, place = block_.share.stages.remainder(stage);
      bool has_come = false;  // a look at a barrier takes 70 cycles, so it is made a stage ahead
#pragma unroll 1
      do {
        const ptx::SharedTile weights(block_.weights_at(place) + warp_ / 4 * 8 * kHalf, kHalf);
        if (!has_come) block_.acquire(stage);
        has_come = block_.full(stage + 1).has_ended(Block::parity(stage + 1));
        place = place + 1 == block_.share.stages.size() ? 0 : place + 1;
        ptx::wgmma_start([&] {
#pragma unroll
          for (int i = 0; i < kTileBlocks * kMmasInBlock; ++i) {
            ptx::Wgmma<8>::bf16(sums, weights.at(i / kMmasInBlock * 8 * kBlockBytes + i % kMmasInBlock * 32),
                                inputs.at(2 * i));
          }
        });
        inputs.address += 2 * kTileBlocks * kMmasInBlock * inputs.count;
        ptx::wgmma_wait<1>();
        block_.empty(stage - 1).arrive_if(lane() == 0 && stage > first_stage);
      } while (stage++ < last_stage);
    });
    block_.empty(last_stage).arrive_if(lane() == 0);
  }

  // mma.sync gives wgmma's bits, and needs no wait before the next fragments are expanded.
  __device__ __forceinline__ void multiply_four_bit(int first_stage, float (&sums)[4]) const {
    const int columns = block_.problem.tokens.columns;
    const uint4* inputs = block_.staged().piece(lane() % 8, lane() / 8);
#pragma unroll 1
    for (int stage = first_stage; stage < first_stage + k_tiles(); ++stage) {
      const uint8_t* atoms = block_.weights_in(stage) + warp_ * 2 * half_pitch(kFormat);
      block_.acquire(stage);
      gpu::expand_blocks<kFormat, kTileBlocks>(
          atoms, half_pitch(kFormat), lane(), [&](int index, const auto& fragments) {
            gpu::multiply_block(sums, fragments,
                                [&](int half) { return inputs + (2 * index + half) * 4 * columns; });
          });
      block_.release(stage);
      inputs += kTileBlocks * 8 * columns;
    }
  }

  const Block& block_;
  int warp_;
};

// Each block of 128 FP8 columns has its own scales, so its sums need no others. The warpgroups take the
// stages by turns and leave those sums in shared memory, and then a thread for each row and token adds them
// in order.
class Fp8Consumer {
 public:
  __device__ explicit Fp8Consumer(const Block& block)
      : block_(block),
        warp_(block.warp),
        token_(even_tokens().remainder(thread())),
        row_(even_tokens().quotient(thread()) % 8),
        strip_(even_tokens().quotient(thread()) / 8) {}

  __device__ __forceinline__ void run(const NormOp& norm) const {
    const Share& share = block_.share;
    Outputs<1> outputs = outputs_of(0);
    stage_inputs<true>(block_, norm);
#pragma unroll 1
    for (int first = 0, stage = warp_ / 4;;) {
      const int strips = ::min(share.round_strips, share.strips - first);
#pragma unroll 1
      for (; stage < (first + strips) * k_tiles().size(); stage += kGroups)
        multiply(stage, stage - first * k_tiles().size());
      sync_consumers();
      if (strip_ < strips) {
        float sums[2] = {};
        add_partials(first + strip_, sums);
        outputs.store(block_.problem.gemm, sums);
      }
      first += strips;
      if (first == share.strips) return;
      outputs = outputs_of(first);
      sync_consumers();
    }
  }

 private:
  __device__ const Divisor& k_tiles() const { return block_.problem.k_tiles; }
  __device__ const Divisor& even_tokens() const { return block_.problem.even_tokens; }
  __device__ Outputs<1> outputs_of(int first) const { return {block_, first + strip_, row_, token_}; }

  // The sums that one warp makes of the round's stage `index`: two blocks of one half, for each row and
  // token.
  __device__ float2* partials(int index, int warp) const {
    return block_.at<float2>(block_.problem.partials +
                             (4 * index + warp) * (block_.problem.partials_pitch / 4));
  }

  // An instruction takes as long for one strip as for four. So its eight runs of rows are the four blocks of
  // each half, and its columns those blocks of the tokens. Each warp keeps the products that belong together.
  __device__ __forceinline__ void multiply(int stage, int index) const {
    const int columns = block_.problem.tokens.columns;
    const ptx::SharedTile weights(block_.weights_in(stage));
    const ptx::InterleavedRows inputs(block_.staged().piece(0, k_tiles().remainder(stage) * 8 * kTileBlocks),
                                      columns, 8 * columns);
    float all[16];
    block_.acquire(stage);
    ptx::wgmma_batch<32>(all, [&] {
#pragma unroll
      for (int i = 0; i < kMmasInBlock; ++i)
        ptx::Wgmma<32>::fp8(all, weights.at(32 * i), inputs.at(2 * i), i > 0);
    });
    block_.empty(stage).arrive_if(lane() == 0);
    const auto own = [&](int i) { return warp_ % 2 ? all[8 + i] : all[i]; };
    const int token = lane() % 4 * 2;
    auto* to =
        reinterpret_cast<float4*>(partials(index, warp_ % 4) + lane() / 4 * even_tokens().size() + token);
    if (token < even_tokens().size()) *to = {own(0), own(6), own(1), own(7)};
  }

  __device__ __forceinline__ void add_partials(int strip, float (&sums)[2]) const {
    const int own = row_ * even_tokens().size() + token_;
#pragma unroll 2
    for (int k_tile = 0; k_tile < k_tiles().size(); ++k_tile) {
      const float2 of_token[] = {*block_.staged().scales(token_, 2 * k_tile),
                                 *block_.staged().scales(token_, 2 * k_tile + 1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 of_row = *block_.weight_scales(strip, k_tile, half);
        const int index = strip_ * k_tiles().size() + k_tile;
        const float2 low = partials(index, 2 * half)[own], high = partials(index, 2 * half + 1)[own];
        sums[half] = fmaf(low.x, of_row.x * of_token[0].x, sums[half]);
        sums[half] = fmaf(low.y, of_row.y * of_token[0].y, sums[half]);
        sums[half] = fmaf(high.x, of_row.z * of_token[1].x, sums[half]);
        sums[half] = fmaf(high.y, of_row.w * of_token[1].y, sums[half]);
      }
    }
  }

  const Block& block_;
  int warp_;
  int token_, row_, strip_;  // whose sums this thread adds; the strip counts within the round
};

}  // namespace expertly::hopper::dense
