#include "backends/hopper/gemv/plan.h"

#include <utility>

#include "backends/hopper/gemv/layout.h"
#include "backends/hopper/products.h"
#include "core/cuda_api.h"
#include "ops/route.h"

namespace expertly::hopper::gemv {
namespace {

bool lay_out_both(LayerPlan& plan) {
  const int blocks = multiprocessor_count();
  if (!lay_out(plan.up, blocks) || !lay_out(plan.down, blocks)) return false;
  // Where its ring cannot hold all of `down`, the rest is best fetched between the two launches.
  const Problem& down = plan.down.problems[0];
  plan.up.takes_turns = plan.down.takes_turns =
      down.stages < down.k_tiles && !is_four_bit(down.gemm.weights.format);
  plan.down.problems[0].prefetches_rest = plan.down.takes_turns;
  // Memory idles until the router has finished, so all of the shared expert comes to L2 then.
  plan.up.problems[1].prefetches_rest = true;
  if (const Problem& shared = plan.down.problems[1]; shared.runs > 0)
    plan.up.shared_down = {shared.gemm.weights, blocks, 1};
  return true;
}

}  // namespace

LayerPlan::LayerPlan(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  bf16* inner = scratch.take<bf16>(static_cast<size_t>(experts.top_k) * experts.up.rows);
  up.experts = experts;
  if (op.route) {
    up.route = *op.route;
    up.route.tokens = 1;
    router = router_product(up.route, scratch);
    if (can_choose(up.route)) up.logits = static_cast<const float*>(router->y);
  }
  down = up;
  down.kind = Params::Kind::down;
  down.problems[0].gemm = gemm_of(product(experts.down, experts.top_k, inner, experts.y));
  up.problems[0].gemm = gemm_of(product(experts.up, experts.top_k, experts.x, inner, experts.activation));
  up.problems[0].gemm.x.repeated = true;
  if (const auto& shared = op.shared) {
    bf16* shared_inner = scratch.take<bf16>(shared->up.rows);
    up.problems[1].gemm = gemm_of(product(shared->up, 1, shared->x, shared_inner, shared->activation));
    down.problems[1].gemm = gemm_of(product(shared->down, 1, shared_inner, shared->y));
  }
}

std::optional<LayerPlan> LayerPlan::of(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  if (experts.tokens != 1 || experts.top_k > kMaxChoices || experts.weight_on_input ||
      (op.route && op.route->ids_given))
    return {};
  LayerPlan plan(scratch, op);
  const bool may_hold_shared = !op.shared || op.shared->y == experts.shared;
  if (may_hold_shared && lay_out_both(plan)) return plan;
  if (!op.shared) return {};

  // With no room in `down`, the shared expert runs one launch ahead, or else two.
  const MlpOp& shared = *op.shared;
  plan.ahead =
      product(shared.up, 1, shared.x, static_cast<bf16*>(plan.up.problems[1].gemm.y.data), shared.activation);
  plan.up.problems[1] = std::exchange(plan.down.problems[1], {});
  if (lay_out_both(plan)) return plan;
  plan.ahead = shared;
  plan.up.problems[1] = {};
  return lay_out_both(plan) ? std::optional(plan) : std::nullopt;
}

}  // namespace expertly::hopper::gemv
