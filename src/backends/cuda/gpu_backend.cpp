#include "backends/cuda/gpu_backend.h"

#include <array>
#include <utility>

#include "core/check.h"
#include "ops/route.h"

namespace expertly::gpu {

std::string GpuBackend::why_not(const Weights& weights) const {
  if (weights.format == Format::f16 || weights.format == Format::f32) {
    return fmt::format("it does not multiply {} weights", name_of(weights.format));
  }
  const int multiple = is_fp8(weights.format) ? 16 : 8;
  if (weights.cols % multiple != 0) {
    return fmt::format("a {} matrix has {} columns, which is not a multiple of {}", name_of(weights.format),
                       weights.cols, multiple);
  }
  if (weights.experts * weights.parts > 1 && weights.rows % 8 != 0) {
    return fmt::format("a stack of matrices has {} rows in each, which is not a multiple of 8", weights.rows);
  }
  return {};
}

std::string GpuBackend::why_not(const AttentionOp& op) const {
  const bool latent = op.value_column == 0;
  const bool fits =
      latent ? op.key_width <= 576 && op.value_width <= 512 : max(op.key_width, op.value_width) <= 256;
  if (fits && op.key_width % 8 == 0 && op.value_width % 8 == 0) return {};
  return fmt::format(
      "attention has keys of width {} and values of width {}; both must be multiples of 8, up to {}",
      op.key_width, op.value_width, latent ? "576 and 512" : "256");
}

std::string GpuBackend::why_not(const NormOp& op) const {
  if (op.width % 8 == 0 && op.width <= kMaxNormWidth) return {};
  return fmt::format("a norm has width {}; it must be a multiple of 8, up to {}", op.width, kMaxNormWidth);
}

size_t GpuBackend::scratch_bytes(const LinearOp& op) const { return carved_size<LinearPlan>(op); }
size_t GpuBackend::scratch_bytes(const MlpOp& op) const { return carved_size<MlpPlan>(op, op.tokens); }
size_t GpuBackend::scratch_bytes(const ExpertsOp& op) const { return carved_size<ExpertsPlan>(op); }

size_t GpuBackend::scratch_bytes(const RouteOp& op) const {
  Carver scratch;
  router_product(op, scratch);
  return scratch.used();
}

void GpuBackend::run(const LinearOp& op, Context context) const {
  if (op.tokens == 0) return;
  Carver scratch(context.scratch);
  const LinearPlan plan(scratch, op);
  EX_CHECK(plan.quantize.rows == 0 || op.x_step == 0, "a product by heads needs weights that are not FP8");
  quantize_and_multiply(plan.quantize, plan.gemm, choose_tiling({&op.weights, 1}, op.tokens, false),
                        context.stream);
}

void GpuBackend::quantize_and_multiply(const QuantizeOp& quantize, Gemm gemm, const Tiling& tiling,
                                       Stream stream) const {
  if (quantize.groups() <= tiling.own_groups) {
    gemm.quantize = quantize;
  } else {
    quantize_rows(quantize, stream);
  }
  multiply(gemm, tiling, stream);
}

void GpuBackend::multiply(const MlpPlan& plan, Stream stream) const {
  quantize_and_multiply(plan.quantize, plan.up, plan.tiling, stream);
  quantize_and_multiply(plan.requantize, plan.down, plan.tiling, stream);
}

void GpuBackend::run(const MlpOp& op, Context context) const {
  if (op.tokens == 0) return;
  Carver scratch(context.scratch);
  const MlpPlan plan(scratch, op, op.tokens, choose_tiling(std::array{op.up, op.down}, op.tokens, false));
  multiply(plan, context.stream);
}

void GpuBackend::run(const RouteOp& op, Context context) const {
  Carver scratch(context.scratch);
  const LinearOp product = router_product(op, scratch);
  run(product, {context.stream, scratch.rest()});
  choose_experts(op, static_cast<const float*>(product.y), context.stream);
}

void GpuBackend::run(const ExpertsOp& op, Context context) const {
  if (op.tokens == 0) return;
  Carver scratch(context.scratch);
  ExpertsPlan plan(scratch, op,
                   choose_tiling(std::array{op.up, op.down}, static_cast<int>(op.pairs()), true));
  run_job(plan.weigh, context.stream);
  if (plan.sort.pairs > 0) sort_by_expert(plan.sort, std::exchange(plan.mlp.quantize, {}), context.stream);
  multiply(plan.mlp, context.stream);
  combine_experts(plan.combine, context.stream);
}

void GpuBackend::run(const NormOp& op, Context context) const { normalize(op, context.stream); }

void GpuBackend::run(const AttentionOp& op, Context context) const {
  attend_decoding(op, context);
  attend_prompts(op, context.stream);
}

void GpuBackend::run(const RopeAttentionOp& op, Context context) const {
  if (!fuses(op)) return Backend::run(op, context);
  const bool projected = rotate_and_attend(op, context);
  if (op.projection && !projected) run(*op.projection, context);
}

}  // namespace expertly::gpu
