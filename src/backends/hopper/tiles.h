// The matrix kernel's tile shapes. In all but one, weights are wgmma's A operand and tokens its B operand:
// tokens then pad to 8 rather than 64, and four-bit weights can come from registers. Every shape adds up a
// product in the same order, so the choice among them never changes a bit.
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

struct TileShape {
  int groups;      // warpgroups that multiply
  int rows;        // of weights
  int tokens;      // at most
  int token_step;  // the instruction's width is the tile's tokens rounded up to this
  int blocks;      // in a pipeline stage
  int stages;
  int residents;  // thread blocks on an SM
};

constexpr TileShape tile_shape(Format format, Form form) {
  const bool four_bit = is_four_bit(format);
  if (format == Format::mxfp4_fp8)
    return form == Form::streaming ? TileShape{1, 64, 16, 8, 2, 5, 3} : TileShape{2, 128, 128, 32, 1, 6, 1};
  if (form == Form::streaming)
    return four_bit ? TileShape{1, 64, 16, 8, 4, 4, 3} : TileShape{1, 64, 16, 8, 2, 5, 2};
  if (form == Form::medium) return {2, 128, 128, 32, four_bit ? 2 : 1, four_bit ? 5 : 6, 1};
  // FP8 needs a second set of sums, which limits its tokens; 256 rows give it 128 gated outputs to rescale.
  return is_fp8(format) ? TileShape{2, 256, 128, 64, 1, 4, 1}
                        : TileShape{2, 128, 256, 32, 1, four_bit ? 5 : 4, 1};
}

struct TileChoice {
  Form form;
  int tokens;  // a tile's most; fewer than the form holds may give more SMs work
};

// What should run a chain of products soonest.
TileChoice choose_tiles(std::span<const Weights> products, int tokens, bool routed, int multiprocessors);

}  // namespace expertly::hopper
