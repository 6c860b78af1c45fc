#include "backends/hopper/skinny/plan.h"

#include "backends/hopper/products.h"
#include "backends/hopper/skinny/layout.h"
#include "core/cuda_api.h"
#include "ops/route.h"

namespace expertly::hopper::skinny {
namespace {

Problem problem_of(const LinearOp& op) { return {.gemm = gemm_of(op)}; }

Problem routed(const LinearOp& op, int pairs_per_row) {
  Problem problem = problem_of(op);
  problem.routed = true;
  problem.pairs_per_row = pairs_per_row;
  return problem;
}

// Blocks that share the tokens out read the weights more than once, which pays only for a small matrix.
bool is_quick(const Problem& problem) {
  return problem.blocks == problem.row_blocks ||
         problem.row_tiles * problem.tile_strips <= 2 * problem.row_blocks;
}

// The narrow GEMM streams weights faster, and expands them much faster, but it starts later. These limits
// were measured on an H200.
bool is_quick(const ExpertsOp& op) {
  const bool four_bit = is_four_bit(op.up.format);
  const double mean_tokens = static_cast<double>(op.pairs()) / op.up.experts;
  const int64_t expert_bytes =
      op.up.parts * op.up.bytes_of_rows(op.up.rows) + op.down.bytes_of_rows(op.down.rows);
  const int64_t bytes = min<int64_t>(op.pairs(), op.up.experts) * expert_bytes;
  const bool small = bytes <= (four_bit ? 55 : 100) << 20 && mean_tokens <= (four_bit ? 1.5 : 8);
  return (op.tokens == 1 || small) && (!four_bit || op.up.cols <= 3072);
}

}  // namespace

std::optional<Params> plan_products(const LinearOp& first, const LinearOp* second) {
  if (!can_share_a_launch(first, second) || first.tokens > kMaxBandTokens) return {};
  Params params{.leads = !widen_low_rank(first, second),
                .problems = {problem_of(first), second ? problem_of(*second) : Problem{}}};
  if (!lay_out(params, multiprocessor_count() / (params.leads ? 1 : 2)) || !is_quick(params.problems[0]))
    return {};
  return params;
}

LayerPlan::LayerPlan(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  const int tokens = min(experts.tokens, kFewTokens);
  const int pairs = tokens * experts.top_k;
  bf16* inner = scratch.take<bf16>(size_t{1} * pairs * experts.up.rows);
  bf16* outputs = scratch.take<bf16>(size_t{1} * pairs * experts.down.rows);
  combine = {experts, outputs};
  up = {.kind = Params::Kind::up,
        .problems = {routed(product(experts.up, pairs, experts.x, inner, experts.activation), experts.top_k)},
        .route = op.route.value_or(RouteOp{.ids = const_cast<int*>(experts.ids)})};
  up.route.tokens = tokens;
  if (op.route) {
    router = router_product(up.route, scratch);
    // For more tokens, a kernel of its own chooses sooner than every block can.
    if (can_choose(up.route) && tokens <= 4 * kThreads / 32) up.logits = static_cast<const float*>(router->y);
  }
  down = up;
  down.kind = Params::Kind::down;
  down.leads = false;
  down.problems[0] = routed(product(experts.down, pairs, inner, outputs), 1);
  if (const auto& shared = op.shared; shared && shared->y == experts.shared) {
    bf16* shared_inner = scratch.take<bf16>(size_t{1} * tokens * shared->up.rows);
    up.problems[1] = problem_of(product(shared->up, tokens, shared->x, shared_inner, shared->activation));
    down.problems[1] = problem_of(product(shared->down, tokens, shared_inner, shared->y));
    holds_shared = true;
  }
}

std::optional<LayerPlan> LayerPlan::of(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  if (experts.tokens == 0 || experts.tokens > kFewTokens || experts.weight_on_input || !is_quick(experts))
    return {};
  const LayerPlan blank(scratch, op);
  for (const bool holds_shared : {blank.holds_shared, false}) {
    LayerPlan plan = blank;
    plan.holds_shared = holds_shared;
    if (!holds_shared) plan.up.problems[1] = plan.down.problems[1] = {};
    if (!lay_out(plan.up, multiprocessor_count()) || !lay_out(plan.down, multiprocessor_count())) continue;
    plan.up.head_start = {experts.up, plan.up.problems[0].blocks, static_cast<int>(experts.pairs())};
    return plan;
  }
  return {};
}

}  // namespace expertly::hopper::skinny
