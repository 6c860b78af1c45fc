// The portable product's tile shapes. Weights are mma's A operand and tokens its B operand. Every shape adds
// up a product in the same order, so the choice among them never changes a bit.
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
  int rows;         // of weights
  int tokens;       // at most
  int token_warps;  // side by side along the tokens; the others lie along the rows
  int token_step;   // a tile costs as much as its tokens rounded up to this
  int blocks;       // in a pipeline stage
  int stages;
  int residents;  // thread blocks on an SM that the registers must allow
};

constexpr TileShape tile_shape(Format format, Form form) {
  const auto of_form = [form](TileShape streaming, TileShape medium, TileShape large) {
    return form == Form::streaming ? streaming : form == Form::medium ? medium : large;
  };
  if (is_four_bit(format))
    return of_form({64, 16, 1, 8, 2, 3, 6}, {128, 32, 1, 16, 2, 3, 3}, {128, 128, 1, 32, 1, 4, 2});
  // FP8 keeps a block's weights in registers while the tokens pass, so a warp has room for 32 rows only.
  if (is_fp8(format))
    return of_form({64, 16, 1, 8, 2, 4, 3}, {128, 64, 1, 16, 1, 3, 2}, {128, 128, 1, 16, 1, 3, 2});
  return of_form({64, 16, 1, 8, 2, 4, 3}, {128, 64, 1, 16, 1, 3, 3}, {128, 128, 2, 32, 1, 3, 2});
}

void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream);

}  // namespace expertly::portable
