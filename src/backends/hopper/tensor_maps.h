// TMA's descriptors.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// A whole stack of matrices, with the axes (column, row, part, strip, expert).
// Gated weights arrive as alternating strips of 8 gate rows and 8 up rows, so a thread ends up with
// both halves of each pair, while the weights in memory stay as checkpoints have them.
CUtensorMap map_weights(const Weights& weights, int box_rows, int box_blocks);

// The stack as one list of lines, with the axes (column, line, block). A line is a row, or 8 four-bit rows. A
// box is 8 rows of `box_blocks` blocks.
CUtensorMap map_half_strips(const Weights& weights, int box_blocks);

constexpr int kBoxTokens = 64;

// Rows of tokens, in boxes of one block. Sizes are in bytes.
CUtensorMap map_tokens(const void* data, int tokens, uint64_t row_bytes, uint64_t stride);

constexpr int output_box_columns(bool gated) { return gated ? 32 : 64; }

// A GEMM's BF16 outputs, under a swizzle as wide as a box. A box at (column, box_tokens - n, first + n,
// matrix) stores only its first n rows, from row `first` on: the others fall off the second axis.
CUtensorMap map_outputs(const gpu::Gemm& gemm, int box_tokens);

// Whether they are BF16, and their rows are aligned for TMA.
bool can_map_outputs(const gpu::Gemm& gemm);

struct Axis {
  int64_t size, stride;  // in elements
  int box;
};

// Attention's rows, in boxes one block wide.
CUtensorMap map_rows(const bf16* data, int64_t columns, Axis inner, Axis outer);

// Whether a tile's first row goes on the strip axis rather than the row axis.
EX_HD bool mapped_by_strips(const Weights& weights) {
  return weights.parts > 1 || is_four_bit(weights.format);
}

// The column axis counts bytes, or for four-bit atoms 8-byte words, so that a box stays within 256.
EX_HD constexpr int mapped_block_size(Format format) {
  return is_four_bit(format) ? block_cols(format) / Atom::kCols * Atom::bytes(format) / 8 : kBlockBytes;
}

}  // namespace expertly::hopper
