// A warp's sums of one four-bit strip, for eight tokens. mma.sync gives wgmma's bits, and needs no wait
// before the next fragments are expanded.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// `stage` is a place in a ring, with the warp's atoms(), full(), empty(), parity() and advance(). `inputs` is
// this lane's first piece of the tokens, which are interleaved in so many columns.
template <Format kFormat, class Stage>
__device__ __forceinline__ void multiply_four_bit(Stage stage, int k_tiles, int half_pitch,
                                                  const uint4* inputs, int columns, float (&sums)[4]) {
  constexpr int kBlocks = stage_blocks(kFormat);
  const int lane = gpu::WarpTeam::rank();
#pragma unroll 1
  for (int left = k_tiles; left > 0; --left, inputs += 8 * kBlocks * columns, stage.advance()) {
    const uint8_t* atoms = stage.atoms();
    stage.full().wait(stage.parity());
    uint32_t loaded = 0;  // the sums would do too, but a lone warp would then wait for the tensor cores
    gpu::expand_blocks<kFormat, kBlocks, true>(
        atoms, half_pitch, lane, [&](int block, const auto& fragments) {
          loaded |= gpu::word_of_each_strip(fragments);
          gpu::multiply_block(sums, fragments,
                              [&](int half) { return inputs + (2 * block + half) * 4 * columns; });
        });
    stage.empty().arrive_after(loaded, lane);
  }
}

}  // namespace expertly::hopper
