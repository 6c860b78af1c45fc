#include "backends/cuda/plans.h"

namespace expertly::gpu {
namespace {

MlpOp mlp_of(Carver& scratch, const ExpertsOp& op, const WeighInputs& weigh) {
  return {op.up,
          op.down,
          op.activation,
          op.weight_on_input ? weigh.pairs : op.tokens,
          op.weight_on_input ? weigh.y : op.x,
          scratch.take<bf16>(op.pairs() * op.down.rows)};
}

}  // namespace

WeighInputs weighing(Carver& scratch, const ExpertsOp& op) {
  const int64_t pairs = op.weight_on_input ? op.pairs() : 0;
  return {op.x,       op.weights,
          op.top_k,   static_cast<int>(pairs),
          op.up.cols, scratch.take<bf16>(pairs * op.up.cols)};
}

LinearPlan::LinearPlan(Carver& scratch, const LinearOp& op) {
  const int cols = op.weights.cols;
  const bool fp8 = takes_fp8_tokens(op.weights.format);
  const int64_t rows = fp8 ? op.tokens : 0;
  quantize = {op.x,
              op.x_stride,
              op.x_rows,
              static_cast<int>(rows),
              cols,
              scratch.take<uint8_t>(rows * cols),
              scratch.take<float>(rows * ceil_div(cols, kScaleBlock)),
              op.weights.format == Format::mxfp4_fp8};
  const Gemm::Input x = fp8 ? Gemm::Input{quantize.codes, cols, quantize.scales, nullptr, 0}
                            : Gemm::Input{op.x, op.x_stride, nullptr, op.x_rows, op.x_step};
  gemm = {
      op.weights,  op.activation, op.scale, op.tokens, x, {op.y, op.y_dtype, op.y_stride, nullptr, op.y_step},
      op.by_slices};
}

MlpPlan::MlpPlan(Carver& scratch, const MlpOp& op, int rows, const Tiling& chosen) : tiling(chosen) {
  bf16* inner = scratch.take<bf16>(static_cast<size_t>(rows) * op.up.rows);
  const LinearPlan first(scratch, product(op.up, op.tokens, op.x, inner, op.activation));
  const LinearPlan second(scratch, product(op.down, rows, inner, op.y));
  quantize = first.quantize;
  up = first.gemm;
  up.tokens = rows;
  requantize = second.quantize;
  down = second.gemm;
  if (!tiling.requantizes || !is_fp8(op.down.format)) return;
  up.y = {requantize.codes, DType::e4m3, op.up.rows, requantize.scales, 0};
  requantize.rows = 0;
}

ExpertsPlan::ExpertsPlan(Carver& scratch, const ExpertsOp& op, const Tiling& tiling)
    : weigh(weighing(scratch, op)),
      mlp(scratch, mlp_of(scratch, op, weigh), static_cast<int>(op.pairs()), tiling),
      combine{op, static_cast<const bf16*>(mlp.down.y.data), nullptr} {
  mlp.down.routed_earlier = true;
  if (op.tokens == 1) {
    mlp.up.routed = mlp.down.routed = {.ids = op.ids};
    mlp.up.x.repeated = !op.weight_on_input;
    return;
  }
  const int pairs = mlp.up.tokens;
  sort = {op.ids,
          pairs,
          op.up.experts,
          op.weight_on_input ? 1 : op.top_k,
          tiling.tile_tokens,
          scratch.take<int>(pairs),
          scratch.take<int>(pairs),
          {scratch.take<Band>(pairs / Tiling::kMinTokens + op.up.experts), scratch.take<int>(1),
           scratch.take<int>(2)}};
  mlp.up.x.rows = sort.sources;
  mlp.up.routed = mlp.down.routed = sort.routed;
  ++mlp.down.routed.claimed;
  combine.rows = sort.rows;
}

}  // namespace expertly::gpu
