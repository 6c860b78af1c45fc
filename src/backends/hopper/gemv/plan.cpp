#include "backends/hopper/gemv/plan.h"

#include "ops/route.h"

namespace expertly::hopper::gemv {
namespace {

constexpr int kLowRank = 256;

Problem problem_of(const LinearOp& op, bool repeated = false) {
  return {.gemm = {op.weights,
                   op.activation,
                   op.scale,
                   op.tokens,
                   {op.x, op.x_stride, nullptr, op.x_rows, 0, repeated},
                   {op.y, op.y_dtype, op.y_stride, nullptr, 0}}};
}

bool is_one_row(const LinearOp& op) { return op.tokens == 1 && op.weights.experts == 1 && !op.x_rows; }

// Whether a product of one token writes any of these bytes.
bool writes(const gpu::Gemm& gemm, const void* data, size_t bytes) {
  const auto y = reinterpret_cast<uintptr_t>(gemm.y.data);
  const auto start = reinterpret_cast<uintptr_t>(data);
  return y < start + bytes && start < y + gemm.weights.rows * size_of(gemm.y.dtype);
}

bool disturbs(const gpu::Gemm& gemm, const gpu::Gemm& other) {
  return writes(gemm, other.x.data, other.weights.cols * sizeof(bf16)) ||
         writes(gemm, other.y.data, other.weights.rows * size_of(other.y.dtype));
}

}  // namespace

std::optional<Params> plan_product(const LinearOp& op) {
  if (!is_one_row(op)) return {};
  Params params{.problems = {problem_of(op)}};
  if (!lay_out(params)) return {};
  return params;
}

std::optional<Params> plan_products(const LinearOp& first, const LinearOp& second) {
  if (!is_one_row(first) || !is_one_row(second)) return {};
  // Products that widen a low-rank projection are all latency, so they start beside the launch that makes it.
  const bool low_rank = max(first.weights.cols, second.weights.cols) <= kLowRank;
  Params params{.leads = !low_rank, .problems = {problem_of(first), problem_of(second)}};
  const gpu::Gemm& one = params.problems[0].gemm;
  const gpu::Gemm& other = params.problems[1].gemm;
  if (disturbs(one, other) || disturbs(other, one) || !lay_out(params)) return {};
  return params;
}

// One block writes the norm's results while others may still read its inputs, so they must not be the same.
bool take_in(Params& params, const NormOp& norm) {
  const bool in_place = norm.y == norm.x || (norm.residual && !norm.earlier_residual);
  if (in_place || norm.token_ids || norm.tokens != 1 || norm.width > kMaxNormWidth) return false;
  for (const Problem& problem : params.problems) {
    const gpu::Gemm& gemm = problem.gemm;
    if (problem.strips == 0) continue;
    if (gemm.x.data != norm.y || gemm.weights.cols != norm.width ||
        writes(gemm, norm.x, norm.width * sizeof(bf16)))
      return false;
  }
  Params normed = params;
  normed.norm = norm;
  if (!lay_out(normed)) return false;
  params = normed;
  return true;
}

LayerPlan::LayerPlan(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  bf16* inner = scratch.take<bf16>(static_cast<size_t>(experts.top_k) * experts.up.rows);
  up = {.kind = Params::Kind::up,
        .problems = {problem_of(product(experts.up, experts.top_k, experts.x, inner, experts.activation),
                                true)},
        .experts = experts};
  down = {.kind = Params::Kind::down,
          .leads = false,
          .problems = {problem_of(product(experts.down, experts.top_k, inner, experts.y))},
          .experts = experts};
  if (op.route) {
    up.route = *op.route;
    up.route.tokens = 1;
    down.route = up.route;
    const LinearOp projection = router_product(up.route, scratch);
    router = {.leads = false, .problems = {problem_of(projection)}};
    logits = static_cast<const float*>(projection.y);
    const Routing& rule = op.route->rule;
    if (rule.top_groups >= rule.groups && rule.scoring != Routing::Scoring::sparse_mixer &&
        op.route->experts <= kMaxExperts)
      up.logits = down.logits = logits;
  }
  if (op.shared) {
    bf16* shared_inner = scratch.take<bf16>(op.shared->up.rows);
    up.problems[1] = problem_of(product(op.shared->up, 1, op.shared->x, shared_inner, op.shared->activation));
    down.problems[1] = problem_of(product(op.shared->down, 1, shared_inner, experts.y));
  }
}

std::optional<LayerPlan> LayerPlan::of(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  if (experts.tokens != 1 || experts.top_k > kMaxChoices || experts.weight_on_input ||
      (op.route && op.route->ids_given))
    return {};
  LayerPlan blank(scratch, op);
  if (blank.router && !lay_out(*blank.router)) return {};
  for (const bool holds_shared : {op.shared && op.shared->y == experts.shared, false}) {
    LayerPlan plan = blank;
    plan.holds_shared = holds_shared;
    if (!holds_shared) plan.up.problems[1] = plan.down.problems[1] = {};
    if (lay_out(plan.up) && lay_out(plan.down)) return plan;
  }
  return {};
}

}  // namespace expertly::hopper::gemv
