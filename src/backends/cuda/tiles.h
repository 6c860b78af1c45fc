// The portable GEMM's tile shapes. Weights are mma's A operand and tokens its B operand. Every shape adds
// up a GEMM in the same order, so the choice among them never changes a bit.
#pragma once

#include "backends/cuda/plans.h"

namespace expertly::portable {

enum class Form : uint8_t { streaming, medium, large };
constexpr Form kForms[] = {Form::streaming, Form::medium, Form::large};

std::string_view name_of(Form form);

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

// The kernel moves along the columns in blocks: 128 bytes of each token.
constexpr int kBlockBytes = 128;

struct TileShape {
  int rows;            // weight rows
  int tokens;          // the most that a tile holds
  int token_warps;     // so many warps lie side by side along the tokens, and the others along the rows
  int token_multiple;  // a tile costs as much as its tokens rounded up to this
  int blocks;          // blocks of columns in a K tile, which fills one pipeline stage
  int stages;
  int blocks_per_sm;  // the registers must allow so many thread blocks on an SM
};

// Every shape fits the 99 KiB of shared memory that all cards have. They have been timed only on Hopper.
constexpr TileShape tile_shape(Format format, Form form) {
  const bool four_bit = is_four_bit(format);
  if (form == Form::streaming)
    return {.rows = 64,
            .tokens = 16,
            .token_warps = 1,
            .token_multiple = 8,
            .blocks = 2,
            .stages = four_bit ? 3 : 4,
            .blocks_per_sm = four_bit ? 6 : 3};
  const bool medium = form == Form::medium;
  if (four_bit && medium)
    return {.rows = 128,
            .tokens = 32,
            .token_warps = 1,
            .token_multiple = 16,
            .blocks = 2,
            .stages = 3,
            .blocks_per_sm = 3};
  if (four_bit)
    return {.rows = 128,
            .tokens = 128,
            .token_warps = 1,
            .token_multiple = 32,
            .blocks = 1,
            .stages = 4,
            .blocks_per_sm = 2};
  // FP8 keeps a block's weights in registers while the tokens pass, so a warp has room for 32 rows only.
  if (is_fp8(format))
    return {.rows = 128,
            .tokens = medium ? 64 : 128,
            .token_warps = 1,
            .token_multiple = 16,
            .blocks = 1,
            .stages = 3,
            .blocks_per_sm = 2};
  if (medium)
    return {.rows = 128,
            .tokens = 64,
            .token_warps = 1,
            .token_multiple = 16,
            .blocks = 1,
            .stages = 3,
            .blocks_per_sm = 3};
  return {.rows = 128,
          .tokens = 128,
          .token_warps = 2,
          .token_multiple = 32,
          .blocks = 1,
          .stages = 3,
          .blocks_per_sm = 2};
}

void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream);

}  // namespace expertly::portable
