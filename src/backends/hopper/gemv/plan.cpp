#include "backends/hopper/gemv/plan.h"

#include "backends/hopper/gemv/layout.h"
#include "backends/hopper/products.h"
#include "core/cuda_api.h"
#include "ops/route.h"

namespace expertly::hopper::gemv {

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
    shared_up = product(shared->up, 1, shared->x, shared_inner, shared->activation);
    up.problems[1].gemm = gemm_of(product(shared->down, 1, shared_inner, shared->y));
  }
}

std::optional<LayerPlan> LayerPlan::of(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  if (experts.tokens != 1 || experts.top_k > kMaxChoices || experts.weight_on_input ||
      (op.route && op.route->ids_given))
    return {};
  LayerPlan plan(scratch, op);
  const int blocks = multiprocessor_count();
  if (!lay_out(plan.down, blocks)) return {};
  // Where its ring cannot hold all of `down`, the rest is best fetched between the two launches.
  const Problem& down = plan.down.problems[0];
  plan.up.takes_turns = plan.down.takes_turns =
      down.stages < down.k_tiles && !is_four_bit(experts.down.format);
  if (lay_out(plan.up, blocks)) return plan;
  plan.shared_up.reset();
  plan.up.problems[1] = {};
  return lay_out(plan.up, blocks) ? std::optional(plan) : std::nullopt;
}

}  // namespace expertly::hopper::gemv
