#include "backends/cuda/tiling.h"

#include <array>

#include "core/cuda_api.h"

namespace expertly::portable {
namespace {

// The largest tiles that the tokens fill, and that still give most SMs work.
Form choose_form(const Weights& weights, int tokens, bool routed) {
  const int each = routed ? ceil_div(tokens, weights.experts) : tokens;
  const auto suits = [&](Form form, int fewest_tokens) {
    const TileShape shape = tile_shape(weights.format, form);
    const int64_t tiles = int64_t{weights.experts} * ceil_div(each, shape.tokens) *
                          ceil_div(weights.rows * weights.parts, shape.rows);
    return each >= fewest_tokens && 2 * tiles >= multiprocessor_count();
  };
  // Routed counts scatter, so some experts have more.
  const int medium = tile_shape(weights.format, Form::medium).tokens;
  if (suits(Form::large, routed ? medium * 7 / 8 : medium + 1)) return Form::large;
  return suits(Form::medium, routed ? 13 : 17) ? Form::medium : Form::streaming;
}

}  // namespace

std::string_view name_of(Form form) {
  return std::array{"streaming", "medium", "large"}.at(static_cast<size_t>(form));
}

gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed,
                          std::optional<Form> fixed) {
  const Form form = fixed ? *fixed : choose_form(products.front(), tokens, routed);
  int tile_tokens = INT32_MAX;
  for (const Weights& weights : products)
    tile_tokens = min(tile_tokens, tile_shape(weights.format, form).tokens);
  return {static_cast<int>(form), tile_tokens};
}

}  // namespace expertly::portable
