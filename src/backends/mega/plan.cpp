#include "backends/mega/plan.h"

#include <array>

#include "backends/hopper/backend.h"
#include "backends/mega/tasks.h"
#include "ops/route.h"

namespace expertly::mega {

Plan::Plan(Carver& scratch, const MoeOp& op, hopper::Form form)
    : route(op.route), experts(scratch, op.experts, hopper::tiling_of(std::array{op.experts.up}, form)) {
  if (route) router = gpu::LinearPlan(scratch, router_product(*route, scratch)).gemm;
  if (op.shared) {
    shared.emplace(scratch, *op.shared, op.shared->tokens);
    if (shared->quantize.rows > 0) {
      shared->up.x = {experts.mlp.quantize.codes, op.experts.up.cols, experts.mlp.quantize.scales, nullptr,
                      0};
    }
  }

  constexpr int kTokens = gpu::Tiling::kFewestTokens;
  const int pairs = experts.mlp.up.tokens;
  const int token_tiles =
      (op.experts.tokens == 1 ? pairs : lesser(pairs, pairs / kTokens + op.experts.up.experts)) +
      ceil_div(op.experts.tokens, kTokens);
  const int widest = greater(op.experts.up.rows, op.shared ? op.shared->up.rows : 0);
  layout = {kPhases + token_tiles, int64_t{token_tiles} * ceil_div(widest, kScaleBlock)};
  counters = scratch.take<int>(layout.size());
}

}  // namespace expertly::mega
