#include "backends/hopper/dense/plan.h"

#include "backends/hopper/dense/layout.h"
#include "backends/hopper/products.h"
#include "core/cuda_api.h"

namespace expertly::hopper::dense {
namespace {

// MLA's products by heads are small, so they start beside the launch before them.
std::optional<Params> plan_by_heads(const LinearOp& op) {
  const Weights& weights = op.weights;
  LinearOp tall = op;
  tall.weights.experts = 1;
  tall.weights.rows *= weights.experts;
  if (weights.format != Format::bf16 || weights.parts > 1 || weights.rows % 16 != 0 || op.x_step % 8 != 0 ||
      op.y_step == 0 || !can_share_a_launch(tall, nullptr))
    return {};
  Params params{.leads = false,
                .problems = {{.gemm = gemm_of(tall), .head_strips = Divisor(weights.rows / 16)}}};
  params.problems[0].gemm.x.expert_stride = op.x_step;
  params.problems[0].gemm.y.expert_stride = op.y_step;
  if (!lay_out(params, multiprocessor_count())) return {};
  return params;
}

}  // namespace

std::optional<Params> plan_products(const LinearOp& first, const LinearOp* second) {
  if (first.weights.experts > 1 && !second) return plan_by_heads(first);
  if (!can_share_a_launch(first, second)) return {};
  Params params{.leads = !widen_low_rank(first, second), .problems = {{.gemm = gemm_of(first)}}};
  if (second) params.problems[1].gemm = gemm_of(*second);
  if (!lay_out(params, multiprocessor_count() / (params.leads ? 1 : 2))) return {};
  return params;
}

std::optional<Params> plan_router(const LinearOp& router, const LinearOp& beside) {
  LinearOp plain = router;
  plain.by_slices = false;
  if (!can_share_a_launch(plain, &beside)) return {};
  Params params{.leads = false, .problems = {{.gemm = gemm_of(beside)}, {.gemm = gemm_of(router)}}};
  if (!lay_out(params, multiprocessor_count())) return {};
  auto& [first, second] = params.problems;
  std::swap(first, second);  // the router is the more urgent, and low blocks start first
  first.first_block = 0;
  second.first_block = first.blocks;
  params.blocks = first.blocks + second.blocks;  // the experts start on the other SMs
  return params;
}

bool take_in(Params& params, const NormOp& norm) {
  if (!can_repeat(norm)) return false;
  for (const Problem& problem : params.problems) {
    if (problem.blocks > 0 && (problem.block_tokens > kMaxNormTokens || !makes_inputs(norm, problem.gemm)))
      return false;
  }
  params.norm = norm;
  return true;
}

}  // namespace expertly::hopper::dense
