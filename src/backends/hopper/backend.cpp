#include "backends/hopper/backend.h"

#include "backends/hopper/attention.h"
#include "backends/hopper/gemm.h"
#include "core/check.h"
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

std::string HopperBackend::why_not(const ExpandedAttentionOp& op) const {
  if (has_prompt_kernel(op)) return {};
  return fmt::format("expanded heads have widths {} + {} and {}, and must have 128 + 64 and 128",
                     op.key_width, op.rotary_width(), op.value_width);
}

void HopperBackend::run(const AttentionOp& op, Context context) const {
  if (op.batch_invariant || !has_prompt_kernel(op)) return GpuBackend::run(op, context);
  gpu::attend_decoding(op, context);
  attend_prompts(op, context);
}

void HopperBackend::run(const ExpandedAttentionOp& op, Context context) const {
  EX_CHECK(has_prompt_kernel(op), "the hopper backend cannot run this attention: {}", why_not(op));
  attend_prompts(op, context);
}

}  // namespace hopper

const Backend& hopper_backend() {
  static const hopper::HopperBackend backend;
  return backend;
}

}  // namespace expertly
