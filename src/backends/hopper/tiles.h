// The Hopper GEMM's tile shapes. In all but one, weights are wgmma's A operand and tokens its B operand:
// tokens then pad to 8 rather than 64, and four-bit weights can come from registers. Every shape adds up its
// GEMMs in the same order, so the choice among them never changes a bit.
//
// No shape uses TMA multicast: with it, the large tiles are 1 to 9% slower at 16,384 tokens.
#pragma once

#include <span>

#include "formats/weights.h"

namespace expertly::hopper {

enum class Form : uint8_t {
  streaming,  // a few tokens an expert: small tiles, several blocks on each SM, bound by memory
  medium,
  large,  // many tokens an expert: bound by the tensor cores
};
constexpr Form kForms[] = {Form::streaming, Form::medium, Form::large};

std::string_view name_of(Form form);

// The kernel moves along the columns in blocks: 128 bytes of each token.
constexpr int kBlockBytes = 128;
EX_HD constexpr int block_cols(Format format) { return takes_fp8_tokens(format) ? 128 : 64; }

// A BF16 sum is one chain of instructions along the row, and for a router's few rows that chain is most of
// the time. So a product `by_slices` sums each run of so many blocks apart, and then adds the slices in
// order. The large form has no registers for that.
constexpr int kSliceBlocks = 4;

struct TileShape {
  int groups;          // consumer warpgroups
  int rows;            // weight rows
  int tokens;          // the most that a tile holds
  int token_multiple;  // the instruction's width is the tile's tokens rounded up to this
  int blocks;          // blocks of columns in a K tile, which fills one pipeline stage
  int stages;
  int blocks_per_sm;
};

// An SM's blocks share 228 KiB of shared memory, which bounds the stages.
constexpr TileShape tile_shape(Format format, Form form) {
  const bool four_bit = is_four_bit(format);
  if (form == Form::streaming) {
    const bool deep_k_tile = four_bit && format != Format::mxfp4_fp8;
    return {.groups = 1,
            .rows = 64,
            .tokens = 16,
            .token_multiple = 8,
            .blocks = deep_k_tile ? 4 : 2,
            .stages = deep_k_tile ? 4 : 5,
            .blocks_per_sm = four_bit ? 3 : 2};
  }
  if (format == Format::mxfp4_fp8)
    return {.groups = 2,
            .rows = 128,
            .tokens = 128,
            .token_multiple = 32,
            .blocks = 1,
            .stages = 6,
            .blocks_per_sm = 1};
  if (form == Form::medium)
    return {.groups = 2,
            .rows = 128,
            .tokens = 128,
            .token_multiple = 32,
            .blocks = four_bit ? 2 : 1,
            .stages = four_bit ? 5 : 6,
            .blocks_per_sm = 1};
  // FP8 needs a second set of sums, which limits its tokens; 256 rows give it 128 gated outputs to rescale.
  if (is_fp8(format))
    return {.groups = 2,
            .rows = 256,
            .tokens = 128,
            .token_multiple = 64,
            .blocks = 1,
            .stages = 4,
            .blocks_per_sm = 1};
  return {.groups = 2,
          .rows = 128,
          .tokens = 256,
          .token_multiple = 32,
          .blocks = 1,
          .stages = four_bit ? 5 : 4,
          .blocks_per_sm = 1};
}

// FP8's large tile needs a first stage and a last one.
inline bool fills_wide_tiles(const Weights& weights) { return weights.cols > block_cols(weights.format); }

// The blocks of columns in a stage of the GEMV or the skinny GEMM.
EX_HD constexpr int stage_blocks(Format format) { return is_four_bit(format) ? 4 : 2; }
EX_HD constexpr int stage_cols(Format format) { return stage_blocks(format) * block_cols(format); }

// The experts that so many pairs are expected to touch, if they choose at random.
double expected_experts(int experts, int64_t pairs);

struct TileChoice {
  Form form;
  int tokens;  // at most, in a tile; fewer than the form holds may give more SMs work
};

// The tiles with which a chain of GEMMs should finish soonest.
TileChoice choose_tiles(std::span<const Weights> matrices, int tokens, bool routed, int multiprocessors);

}  // namespace expertly::hopper
