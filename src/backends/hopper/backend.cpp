#include "backends/hopper/backend.h"

#include "backends/hopper/gemm.h"
#include "core/cuda_api.h"

namespace expertly {
namespace hopper {

gpu::Tiling tiling_of(std::span<const Weights> products, Form form) {
  const Weights& first = products.front();
  int tile_tokens = tile_shape(first.format, form).tokens;
  for (const Weights& weights : products)
    tile_tokens = lesser(tile_tokens, tile_shape(weights.format, form).tokens);
  return {static_cast<int>(form), tile_tokens * cluster_blocks(form),
          tile_shape(first.format, form).rows == 2 * kScaleBlock && first.parts == 2,
          form == Form::streaming ? 64 : 0};
}

gpu::Tiling HopperBackend::choose_tiling(std::span<const Weights> products, int tokens, bool routed) const {
  return tiling_of(products, form_ ? *form_ : choose_form(products, tokens, routed, multiprocessor_count()));
}

void HopperBackend::multiply(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) const {
  with_kernel_format(gemm.weights.format,
                     [&]<Format kFormat> { launch_gemm<kFormat>(gemm, tiling, stream); });
}

}  // namespace hopper

const Backend& hopper_backend() {
  static const hopper::HopperBackend backend;
  return backend;
}

}  // namespace expertly
