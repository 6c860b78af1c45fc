#include "backends/gpu/few_tokens.h"

#include "backends/cuda/kernels.h"
#include "backends/hopper/gemv/plan.h"
#include "backends/hopper/skinny/plan.h"

namespace expertly::gpu {
namespace {

namespace gemv = hopper::gemv;
namespace skinny = hopper::skinny;

// Each kernel's namespace has its own take_in() and launch().
template <class Params>
bool try_launch(std::optional<Params>& params, const NormOp* norm, Stream stream) {
  if (!params || (norm && !take_in(*params, *norm))) return false;
  launch(*params, stream);
  return true;
}

}  // namespace

size_t FewTokens::try_products(const LinearOp& first, const LinearOp* second, const NormOp* norm,
                               const QuantizeOp& rounded) const {
  if (!kernels_.gemv) return 0;
  if (auto pair = second ? gemv::plan_products(first, *second) : std::nullopt;
      try_launch(pair, norm, stream_))
    return 2;
  if (auto alone = gemv::plan_product(first)) return try_launch(alone, norm, stream_) ? 1 : 0;

  auto params = second ? skinny::plan_products(first, second) : std::nullopt;
  const size_t count = params ? 2 : 1;
  if (!params) params = skinny::plan_products(first);
  if (params && rounded.rows > 0) params->problems[0].gemm.x = {rounded.codes, rounded.cols, rounded.scales};
  return try_launch(params, norm, stream_) ? count : 0;
}

bool FewTokens::try_gemv(const MoeOp& op, std::byte* memory, const NormOp* norm) const {
  if (!kernels_.gemv || kernels_.mega == Kernels::Mega::always) return false;
  Carver scratch(memory);
  auto plan = gemv::LayerPlan::of(scratch, op);
  if (!plan || (op.route ? !try_launch(plan->router, norm, stream_) : norm != nullptr)) return false;
  if (op.route && !plan->up.logits) choose_experts(*op.route, plan->logits, stream_);
  if (op.shared && !plan->holds_shared) run(*op.shared, scratch.rest());
  gemv::launch(plan->up, stream_);
  gemv::launch(plan->down, stream_);
  return true;
}

bool FewTokens::try_skinny(const MoeOp& op, std::byte* memory, const NormOp* norm, FinishOp finish) const {
  if (!kernels_.gemv || kernels_.mega == Kernels::Mega::always) return false;
  Carver scratch(memory);
  const auto plan = skinny::LayerPlan::of(scratch, op);
  // The GEMV, where it fits, is quicker even if the norm must go first.
  if (Carver other; !plan || (norm && gemv::LayerPlan::of(other, op))) return false;
  if (auto router = op.route ? skinny::plan_router(*plan->router) : std::nullopt;
      !try_launch(router, norm, stream_)) {
    if (norm) return false;
    if (op.route) run(*plan->router, scratch.rest());
  }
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
