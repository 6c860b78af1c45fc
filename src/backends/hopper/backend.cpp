#include "backends/hopper/backend.h"

#include "backends/hopper/attention.h"
#include "backends/hopper/gemm.h"
#include "backends/hopper/gemv/plan.h"
#include "core/check.h"
#include "core/cuda_api.h"

namespace expertly {
namespace hopper {

gpu::Tiling tiling_of(std::span<const Weights> products, Form form) {
  const Weights& first = products.front();
  int tile_tokens = tile_shape(first.format, form).tokens;
  for (const Weights& weights : products)
    tile_tokens = min(tile_tokens, tile_shape(weights.format, form).tokens);
  return {static_cast<int>(form), tile_tokens,
          tile_shape(first.format, form).rows == 2 * kScaleBlock && first.parts == 2,
          form == Form::streaming ? 64 : 0};
}

gpu::Tiling HopperBackend::choose_tiling(std::span<const Weights> products, int tokens, bool routed) const {
  if (form_) return tiling_of(products, *form_);
  const TileChoice choice = choose_tiles(products, tokens, routed, multiprocessor_count());
  gpu::Tiling tiling = tiling_of(products, choice.form);
  tiling.tile_tokens = min(tiling.tile_tokens, choice.tokens);
  return tiling;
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

size_t HopperBackend::scratch_bytes(const ExpertsOp& op) const {
  return max(GpuBackend::scratch_bytes(op), carved_size<gemv::LayerPlan>(MoeOp{.experts = op}));
}

size_t HopperBackend::scratch_bytes(const MoeOp& op) const {
  return carved_size<gemv::LayerPlan>(op) + GpuBackend::scratch_bytes(op);
}

void HopperBackend::run(const LinearOp& op, Context context) const {
  const auto pass = form_ ? std::nullopt : gemv::plan_product(op);
  if (!pass) return GpuBackend::run(op, context);
  gemv::launch(*pass, context.stream);
}

void HopperBackend::run(const NormedLinearOp& op, Context context) const {
  auto pass = form_ ? std::nullopt : gemv::plan_product(op.linear);
  if (!pass || !gemv::take_in(*pass, op.norm)) return GpuBackend::run(op, context);
  gemv::launch(*pass, context.stream);
}

void HopperBackend::run(const MlpOp& op, Context context) const {
  if (op.tokens > 1) return GpuBackend::run(op, context);
  Backend::run(op, context);  // NOLINT(bugprone-parent-virtual-call): as two products, which may be lone
}

void HopperBackend::run(const ExpertsOp& op, Context context) const {
  if (!run_gemv({.experts = op}, context)) GpuBackend::run(op, context);
}

void HopperBackend::run(const MoeOp& op, Context context) const {
  if (!run_gemv(op, context)) GpuBackend::run(op, context);
}

bool HopperBackend::run_gemv(const MoeOp& op, Context context) const {
  Carver scratch(context.scratch);
  auto plan = form_ ? std::nullopt : gemv::LayerPlan::of(scratch, op);
  if (!plan) return false;
  context.scratch = scratch.rest();
  if (op.norm && !(plan->router && gemv::take_in(*plan->router, *op.norm))) run(*op.norm, context);
  if (plan->router) gemv::launch(*plan->router, context.stream);
  if (op.route && !plan->up.logits) gpu::choose_experts(*op.route, plan->logits, context.stream);
  if (op.shared && !plan->holds_shared) run(*op.shared, context);
  gemv::launch(plan->up, context.stream);
  gemv::launch(plan->down, context.stream);
  return true;
}

}  // namespace hopper

const Backend& hopper_backend() {
  static const hopper::HopperBackend backend;
  return backend;
}

}  // namespace expertly
