// A warp's sums of one four-bit strip, for eight tokens. mma.sync gives wgmma's bits, and needs no wait
// before the next fragments are expanded.
#pragma once

#include "backends/cuda/expand.cuh"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// `stage` is a place in a ring, with the warp's `atoms`, full(), empty(), parity() and advance(). `inputs` is
// this lane's first piece of the tokens, which are interleaved in so many columns.
template <Format kFormat, class Stage>
__device__ __forceinline__ void multiply_four_bit(Stage stage, int k_tiles, int half_pitch,
                                                  const uint4* inputs, int columns, float (&sums)[4]) {
  constexpr int kBlocks = stage_blocks(kFormat);
  const int lane = gpu::WarpTeam::rank();
#pragma unroll 1
  for (int left = k_tiles; left > 0; --left, inputs += 8 * kBlocks * columns, stage.advance()) {
    stage.full().wait(stage.parity());
    gpu::expand_blocks<kFormat, kBlocks, true>(
        stage.atoms, half_pitch, lane, [&](int block, const auto& fragments) {
          gpu::multiply_block(sums, fragments,
                              [&](int half) { return inputs + (2 * block + half) * 4 * columns; });
        });
    // Only now: an arrival does not wait for loads in flight, so TMA could refill the stage under them.
    stage.empty().arrive_as_warp(lane);
  }
}

}  // namespace expertly::hopper
