#include "backends/hopper/tiling.h"

#include "core/cuda_api.h"

namespace expertly::hopper {

gpu::Tiling tiling_of(std::span<const Weights> products, Form form) {
  const Weights& first = products.front();
  int tile_tokens = tile_shape(first.format, form).tokens;
  for (const Weights& weights : products)
    tile_tokens = min(tile_tokens, tile_shape(weights.format, form).tokens);
  return {
      static_cast<int>(form), tile_tokens,
      tile_shape(first.format, form).rows == 2 * kScaleBlock && first.parts == 2 && fills_wide_tiles(first),
      form == Form::streaming ? 64 : 0};
}

gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed,
                          std::optional<Form> fixed) {
  if (fixed) return tiling_of(products, *fixed);
  const TileChoice choice = choose_tiles(products, tokens, routed, multiprocessor_count());
  gpu::Tiling tiling = tiling_of(products, choice.form);
  tiling.tile_tokens = min(tiling.tile_tokens, choice.tokens);
  return tiling;
}

}  // namespace expertly::hopper
