// A warp takes about twice as long to expand a four-bit strip as to multiply it. So where a block has only a
// few strips, the spare warps fill the ring with them in BF16, and do most of that before the tokens exist.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/dense/consumer.cuh"
#include "backends/ptx/evict.cuh"

namespace expertly::hopper::dense {

// The warps take turns with the tiles: a tile is one strip of one stage. It serves BF16 weights too.
template <Format kFormat>
class ExpandingConsumer {
 public:
  static constexpr bool kExpands = true;
  EX_HD static bool serves(const Problem& problem) {
    return problem.ring_format == Format::bf16 &&
           (problem.gemm.weights.format == kFormat || !problem.expands());
  }

  __device__ explicit ExpandingConsumer(const Block& block) : block_(block) {}

  // All the consumers fill the ring. The first warpgroup then multiplies. The others help with the tokens,
  // and keep the ring full. The loop spares a copy of the code.
  __device__ __forceinline__ void run(const NormOp& norm) const {
#pragma unroll 1
    for (int first = 0;; first = block_.share.stages.size()) {
      const int end = first > 0 ? block_.problem.k_tiles.size() : block_.share.stages.size();
      if (block_.problem.expands()) expand_stages(first, end, first > 0 ? 4 : 0);
      if (first > 0) return;
      ChainConsumer<Format::bf16>(block_).run(norm);
      if (block_.warp < 4 || !block_.problem.expands()) return;
    }
  }

 private:
  __device__ __forceinline__ void expand_stages(int first, int end, int first_warp) const {
    const int strips = block_.share.strips, places = block_.share.stages.size();
#pragma unroll 1
    for (int tile = first * strips + block_.warp - first_warp; tile < end * strips;
         tile += kWarps - first_warp) {
      const int stage = small_quotient(tile, strips), strip = tile - stage * strips;
      expand(stage, strip, [&] {
        if (stage >= places) block_.empty(stage - places).wait(Block::parity(stage - places));
      });
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // wgmma reads it
      block_.full(stage).arrive_as_warp(lane());
    }
  }

  template <class AwaitPlace>
  __device__ __forceinline__ void expand(int stage, int strip, const AwaitPlace& await_place) const {
    const int lane = gpu::opaque_lane();
    const int blocks = block_.problem.line_bytes / Atom::bytes(kFormat) - stage * kTileBlocks;
    const int first = stage * kTileBlocks * Atom::bytes(kFormat);
    const uint8_t* const halves[] = {block_.line(strip, 0) + first, block_.line(strip, 1) + first};
    gpu::PackedAtoms<kFormat> packed[kTileBlocks] = {};
#pragma unroll
    for (int i = 0; i < kTileBlocks; ++i) {
      if (i < blocks) packed[i].fetch(halves, i * Atom::bytes(kFormat), lane);
    }
    await_place();

    // A lane names one row of one of a fragment's four matrices, under the 128-byte swizzle.
    constexpr int kHalf = half_pitch(Format::bf16);
    const int row = lane % 8;
    uint8_t* to = block_.weights_in(stage) + (2 * strip + lane / 8 % 2) * kHalf + row * kBlockBytes;
#pragma unroll
    for (int i = 0; i < kTileBlocks; ++i) {
      uint32_t fragments[4][4];
      packed[i].expand(fragments);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        ptx::stmatrix<false>(to + i * 8 * kBlockBytes + 16 * ((2 * j + lane / 16) ^ row), fragments[j]);
    }
  }

  const Block& block_;
};

// In place of the producer's copies, this brings the block's weights to L2.
__device__ __forceinline__ void prefetch_lines(const Block& block) {
  if (lane() < 2 * block.share.strips)
    ptx::bulk_prefetch_streaming(block.line(lane() / 2, lane() % 2), block.problem.line_bytes);
}

}  // namespace expertly::hopper::dense
