#include <array>
#include <optional>

#include "backends/hopper/gemm.h"
#include "core/cuda_api.h"

namespace expertly {
namespace hopper {
namespace {

class HopperBackend final : public gpu::GpuBackend {
 public:
  explicit HopperBackend(std::optional<Form> form = {}) : form_(form) {}

  std::string_view name() const override { return "hopper"; }

 protected:
  gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed) const override {
    const Form form = form_ ? *form_ : choose_form(products, tokens, routed, multiprocessor_count());
    const Weights& first = products.front();
    int tile_tokens = tile_shape(first.format, form).tokens;
    for (const Weights& weights : products)
      tile_tokens = lesser(tile_tokens, tile_shape(weights.format, form).tokens);
    return {static_cast<int>(form), tile_tokens,
            tile_shape(first.format, form).rows == 2 * kScaleBlock && first.parts == 2};
  }

  void multiply(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) const override {
    const Format format = gemm.weights.format;
    const auto launch = is_fp8(format)            ? launch_gemm<Format::fp8>
                        : format == Format::nvfp4 ? launch_gemm<Format::nvfp4>
                        : format == Format::mxfp4 ? launch_gemm<Format::mxfp4>
                        : format == Format::int4  ? launch_gemm<Format::int4>
                                                  : launch_gemm<Format::bf16>;
    launch(gemm, tiling, stream);
  }

 private:
  std::optional<Form> form_;
};

}  // namespace

const Backend& backend_with(Form form) {
  static const std::array backends = {HopperBackend(Form::streaming), HopperBackend(Form::medium),
                                      HopperBackend(Form::large)};
  return backends.at(static_cast<size_t>(form));
}

}  // namespace hopper

const Backend& hopper_backend() {
  static const hopper::HopperBackend backend;
  return backend;
}

}  // namespace expertly
