#include "backends/gpu/few_tokens.h"

#include "backends/cuda/kernels.h"
#include "backends/hopper/dense/plan.h"
#include "backends/hopper/gemv/plan.h"
#include "backends/hopper/router.h"
#include "backends/hopper/skinny/plan.h"

namespace expertly::gpu {
namespace {

namespace dense = hopper::dense;
namespace gemv = hopper::gemv;
namespace skinny = hopper::skinny;

}  // namespace

bool FewTokens::try_dense(const std::optional<dense::Params>& planned, const NormOp* norm) const {
  auto params = planned;
  if (!params || (norm && !take_in(*params, *norm))) return false;
  launch(*params, last_dense_, stream_);
  return true;
}

size_t FewTokens::try_products(const LinearOp& first, const LinearOp* second, const NormOp* norm,
                               const QuantizeOp& rounded) const {
  if (!kernels_.gemv) return 0;
  const auto with_rounded = [&](auto&& params) {
    if (params && rounded.rows > 0)
      params->problems[0].gemm.x = {rounded.codes, rounded.cols, rounded.scales};
    return params;
  };
  if (second && try_dense(with_rounded(dense::plan_products(first, second)), norm)) return 2;
  if (try_dense(with_rounded(dense::plan_products(first)), norm)) return 1;
  if (norm) return 0;

  auto params = second ? skinny::plan_products(first, second) : std::nullopt;
  const size_t count = params ? 2 : 1;
  if (!params) params = skinny::plan_products(first);
  if (!params) return 0;
  skinny::launch(*with_rounded(params), stream_);
  return count;
}

bool FewTokens::try_router(const std::optional<LinearOp>& router, const NormOp* norm,
                           std::byte* memory) const {
  if (!router) return !norm;
  const bool suits = kernels_.gemv && hopper::router::suits(*router);
  if (norm && !(suits && hopper::router::takes_in(*router, *norm))) return false;
  suits ? hopper::router::launch(*router, norm, stream_) : run(*router, memory);
  return true;
}

bool FewTokens::try_gemv(const MoeOp& op, std::byte* memory, const NormOp* norm) const {
  if (!kernels_.gemv || kernels_.mega == Kernels::Mega::always) return false;
  Carver scratch(memory);
  const auto plan = gemv::LayerPlan::of(scratch, op);
  if (!plan) return false;
  const auto* shared_up = plan->ahead ? std::get_if<LinearOp>(&*plan->ahead) : nullptr;
  if (!plan->router || !shared_up || !try_dense(dense::plan_router(*plan->router, *shared_up), norm)) {
    if (!try_router(plan->router, norm, scratch.rest())) return false;
    if (plan->ahead) run(*plan->ahead, scratch.rest());
  }
  if (op.route && !plan->up.logits)
    choose_experts(*op.route, static_cast<const float*>(plan->router->y), stream_);
  gemv::launch(plan->up, stream_);
  gemv::launch(plan->down, stream_);
  return true;
}

bool FewTokens::try_skinny(const MoeOp& op, std::byte* memory, const NormOp* norm, FinishOp finish) const {
  if (!kernels_.gemv || kernels_.mega == Kernels::Mega::always) return false;
  Carver scratch(memory);
  const auto plan = skinny::LayerPlan::of(scratch, op);
  if (!plan || !try_router(plan->router, norm, scratch.rest())) return false;
  if (op.route && !plan->up.logits)
    choose_experts(*op.route, static_cast<const float*>(plan->router->y), stream_);
  if (op.shared && !plan->holds_shared) run(*op.shared, scratch.rest());
  skinny::launch(plan->up, stream_);
  skinny::launch(plan->down, stream_);
  finish.combine = plan->combine;
  finish.routed_earlier = true;
  finish.route = plan->up.route;
  finish.logits = plan->up.logits;
  finish_experts(finish, stream_);
  return true;
}

void FewTokens::run(const Op& op, std::byte* memory) const {
  const Instruction instruction{op, memory};
  launch_all(kernels_, {&instruction, 1}, stream_);
}

}  // namespace expertly::gpu
