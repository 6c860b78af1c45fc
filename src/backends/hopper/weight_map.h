#pragma once

#include <cuda.h>

#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// One TMA descriptor for a whole stack of matrices, with the axes (column, row, part, strip, expert).
// Gated weights arrive as alternating strips of 8 gate rows and 8 up rows, so a thread ends up with
// both halves of each pair, while the weights in memory stay as checkpoints have them.
CUtensorMap map_weights(const Weights& weights, int box_rows, int box_blocks);

// Whether a tile's first row goes on the strip axis rather than the row axis.
EX_HD bool mapped_by_strips(const Weights& weights) {
  return weights.parts > 1 || is_four_bit(weights.format);
}

// The column axis counts bytes, or for four-bit atoms 8-byte words, so that a box stays within 256.
EX_HD constexpr int mapped_block_size(Format format) {
  return is_four_bit(format) ? block_cols(format) / Atom::kCols * Atom::bytes(format) / 8 : kBlockBytes;
}

}  // namespace expertly::hopper
