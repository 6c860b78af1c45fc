// A consumer warp's main loops, in each family of formats. A warpgroup has a tile, and each warp a strip of
// it.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/skinny/block.cuh"
#include "backends/hopper/variants.cuh"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper::skinny {

template <class Formats>
class Mainloop {
 public:
  __device__ Mainloop(const Problem& problem, SharedMemory memory, int warp)
      : problem_(problem), memory_(memory), group_(warp >> 2), strip_(warp & 3) {}

  __device__ int group() const { return group_; }
  __device__ int strip() const { return strip_; }

  // Starts one group of copies, which is empty if there is no such tile.
  __device__ __forceinline__ void fetch_block_scales(const Segment& segment, int index) const {
    if (Formats::is_fp8(weights().format) && index < segment.tiles && strip_ < problem_.tile_strips) {
      const Tile tile = segment.tile(index);
      const uint32_t blocks =
          has_block_scales(weights().format) ? ceil_div<uint32_t>(weights().cols, kScaleBlock) : 0;
      const uint32_t matrix = tile.expert * weights().parts + (lane() & weights().parts - 1);
      const uint32_t row =
          ::min(tile.first_output + nearest_strip() * (gated() ? 8 : 16), weights().rows - 1);
      const float* from =
          weights().scales +
          (matrix * ceil_div<uint32_t>(weights().rows, kScaleBlock) + row / kScaleBlock) * blocks;
#pragma unroll 1
      for (uint32_t i = lane(); i < 4 * problem_.k_tiles; i += 32) {
        float* to = &block_scales(index)->x + i;
        if (i / 2 < blocks) {
          ptx::cp_async4(ptx::shared_address(to), from + i / 2, true);
        } else {
          *to = 1;
        }
      }
    }
    ptx::cp_async_commit();
  }

  // Adds tile number `index` to `sums`. Its round has `groups` tiles, and begins at `round_stage` in the
  // ring. At most one group of scales may have been asked for after this tile's.
  __device__ __forceinline__ void multiply(const Tile& tile, int index, int groups, int round_stage,
                                           float* sums) {
    groups_ = groups;
    stage_ = uniform(round_stage + group_ - (round_stage + group_ < problem_.stages ? 0 : problem_.stages));
    column_ = uniform(tile.first_column);
    ptx::cp_async_wait<1>();
    __syncwarp();
    uniform(tile.tokens) <= 8 ? multiply_as<8>(index, sums) : multiply_as<16>(index, sums);
  }

 private:
  __device__ const Weights& weights() const { return problem_.gemm.weights; }
  __device__ bool gated() const { return weights().parts > 1; }
  __device__ const uint8_t* weights_in(int stage) const {
    return memory_.at<uint8_t>(stage * problem_.stage_bytes);
  }

  // Waits for the tile's next stage, and returns it.
  __device__ __forceinline__ int acquire() {
    const int stage = stage_;
    memory_.full(group_, stage).wait(parities_ >> stage & 1);
    parities_ ^= 1U << stage;
    stage_ += groups_ - (stage + groups_ >= problem_.stages ? problem_.stages : 0);
    return stage;
  }

  __device__ void release(int stage) const { memory_.empty(stage).arrive_as_warp(lane()); }

  // The warps that a narrow tile leaves over stand in for its last strip.
  __device__ int nearest_strip() const { return ::min(strip_, problem_.tile_strips - 1); }

  // For each stage, the FP8 scales of its first block's two halves of the strip, and then of its second
  // block's. They come from memory, not L2, so there is room for those of the next round too.
  __device__ float4* block_scales(int index) const {
    const int buffer = (static_cast<uint32_t>(index) / kGroups % 2 ? kGroups : 0) + group_;
    return memory_.at<float4>(problem_.weight_scales) +
           (buffer * problem_.tile_strips + nearest_strip()) * problem_.k_tiles;
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_as(int index, float* sums) {
    Formats::visit(weights().format, [&]<Format kFormat> {
      if constexpr (kFormat == Format::fp8) {
        multiply_fp8<kWidth>(index, sums);
      } else if constexpr (kFormat == Format::bf16) {
        problem_.overlaps ? multiply_bf16<kWidth, 1>(sums) : multiply_bf16<kWidth, 0>(sums);
      } else {
        multiply_four_bit<kFormat, kWidth>(sums);
      }
    });
  }

  // wgmma's descriptors for a stage, whose instruction i takes the next 32 bytes of every row.
  struct Operands {
    ptx::SharedTile blocks[2];
    ptx::InterleavedRows inputs;

    __device__ uint64_t a(int i) const { return blocks[i / kMmasInBlock].at(i % kMmasInBlock * 32); }
    __device__ uint64_t b(int i) const { return inputs.at(2 * i); }
  };

  __device__ Operands operands(int k_tile, int stage) const {
    const uint4* inputs = memory_.at<uint4>(problem_.inputs) + k_tile * 16 * problem_.columns + column_;
    const ptx::SharedTile first(weights_in(stage));
    ptx::SharedTile second = first;
    second.address += static_cast<uint32_t>(problem_.stage_bytes) / 32;
    return {{first, second}, ptx::InterleavedRows(inputs, problem_.columns)};
  }

  // With a lag, the tensor cores work on one stage while the warp prepares the next.
  template <int kWidth, int kLag>
  __device__ __forceinline__ void multiply_bf16(float* sums) {
    int earlier = 0;
    ptx::wgmma_await<kWidth>(sums, [&] {
#pragma unroll 1
      for (int k_tile = 0; k_tile < problem_.k_tiles; ++k_tile) {
        const int stage = acquire();
        const Operands own = operands(k_tile, stage);
        ptx::wgmma_start([&] {
#pragma unroll
          for (int i = 0; i < 2 * kMmasInBlock; ++i) ptx::Wgmma<kWidth>::bf16(sums, own.a(i), own.b(i));
        });
        ptx::wgmma_wait<kLag>();
        if (k_tile >= kLag) release(kLag ? earlier : stage);
        earlier = stage;
      }
    });
    if (kLag) release(earlier);
  }

  // Each block of 128 columns has its own scales, so it is summed apart and then added in float32.
  template <int kWidth>
  __device__ __forceinline__ void multiply_fp8(int index, float* sums) {
    const float4* row_scales = block_scales(index);
    const float* token_scales = memory_.at<float>(problem_.input_scales) + column_ + (lane() & 3) * 2;
#pragma unroll 1
    for (int k_tile = 0; k_tile < problem_.k_tiles; ++k_tile) {
      const int stage = acquire();
      const Operands own = operands(k_tile, stage);
      alignas(16) float partials[2][kWidth / 2];
      float4 of_rows;
      float of_tokens[2][kWidth / 4];
      ptx::wgmma_await<2 * kWidth>(partials[0], [&] {
        ptx::wgmma_start([&] {
#pragma unroll
          for (int i = 0; i < 2 * kMmasInBlock; ++i) {
            const int which = i % 2 * kMmasInBlock + i / 2;
            ptx::Wgmma<kWidth>::fp8(partials[i % 2], own.a(which), own.b(which), i > 1);
          }
        });
        of_rows = row_scales[k_tile];
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) {
          const int block = i % 2, at = i / 2;
          of_tokens[block][at] = token_scales[(2 * k_tile + block) * problem_.columns + at / 2 * 8 + at % 2];
        }
      });
      release(stage);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const int block = i / (kWidth / 2), at = i % (kWidth / 2);
        const float of_row = (&of_rows.x)[2 * block + at % 4 / 2];
        sums[at] = fmaf(partials[block][at], of_row * of_tokens[block][at / 4 * 2 + at % 2], sums[at]);
      }
    }
  }

  // mma.sync gives wgmma's bits, and needs no wait before the next fragments are expanded.
  template <Format kFormat, int kWidth>
  __device__ __forceinline__ void multiply_four_bit(float* sums) {
    // A wide tile, or MXFP4's two ways to expand, leave no registers for a whole stage.
    constexpr int kBlocks = stage_blocks(kFormat) / (kWidth / 8) / (kFormat == Format::mxfp4 ? 2 : 1);
    const int columns = problem_.columns;
    const uint4* inputs =
        memory_.at<uint4>(problem_.inputs) + (lane() >> 3) * columns + column_ + (lane() & 7);
    uint32_t loaded = 0;
    const auto multiply = [&](int block, const auto& fragments) {
      loaded |= gpu::word_of_each_strip(fragments);
#pragma unroll
      for (int first = 0; first < kWidth; first += 8) {
        gpu::multiply_block(reinterpret_cast<float (&)[4]>(sums[first / 2]), fragments,
                            [&](int half) { return inputs + (2 * block + half) * 4 * columns + first; });
      }
    };
    const int own = lane();
#pragma unroll 1
    for (int k_tile = 0; k_tile < problem_.k_tiles; ++k_tile) {
      const int stage = acquire();
#pragma unroll 1
      for (int first = 0; first < stage_blocks(kFormat) && strip_ < problem_.tile_strips; first += kBlocks) {
        const uint8_t* atoms =
            weights_in(stage) + strip_ * strip_bytes(kFormat) + first * Atom::bytes(kFormat);
        gpu::expand_blocks<kFormat, kBlocks>(atoms, strip_bytes(kFormat) / 2, own, multiply);
        inputs += kBlocks * 8 * columns;
      }
      memory_.empty(stage).arrive_after(loaded, lane());
    }
  }

  const Problem& problem_;
  SharedMemory memory_;
  int group_, strip_;
  uint32_t parities_ = 0;  // of each stage's next phase
  int groups_ = 0;         // that have a tile in this round
  int stage_ = 0;          // the tile's next
  int column_ = 0;         // of the tile's first token, in shared memory
};

}  // namespace expertly::hopper::skinny
