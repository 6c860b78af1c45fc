#include "backends/cuda/backend.h"

#include <array>

#include "core/check.h"
#include "core/cuda_api.h"
#include "ops/backend.h"

namespace expertly {
namespace portable {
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

std::string CudaBackend::why_not(const Weights& weights) const {
  if (weights.format == Format::mxfp4_fp8) return "it multiplies MXFP4 weights only by BF16 activations";
  return GpuBackend::why_not(weights);
}

std::string CudaBackend::why_not(const ExpandedAttentionOp& /*op*/) const {
  return "it reads MLA only in the absorbed form";
}

void CudaBackend::run(const ExpandedAttentionOp& op, Context /*context*/) const {
  fail("the cuda backend cannot run this attention: {}", why_not(op));
}

gpu::Tiling CudaBackend::choose_tiling(std::span<const Weights> products, int tokens, bool routed) const {
  const Form form = form_ ? *form_ : choose_form(products.front(), tokens, routed);
  int tile_tokens = INT32_MAX;
  for (const Weights& weights : products)
    tile_tokens = min(tile_tokens, tile_shape(weights.format, form).tokens);
  return {static_cast<int>(form), tile_tokens};
}

void CudaBackend::multiply(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) const {
  EX_CHECK(gemm.weights.format != Format::mxfp4_fp8, "the cuda backend cannot run this product: {}",
           why_not(gemm.weights));
  launch_gemm(gemm, tiling, stream);
}

}  // namespace portable

const Backend& cuda_backend() {
  static const portable::CudaBackend backend;
  return backend;
}

bool is_hopper(Device device) {
  int major = 0;
  EX_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.gpu));
  return major == 9;
}

}  // namespace expertly
