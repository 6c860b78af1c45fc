#pragma once

#include "backends/hopper/gemv/pass.h"

namespace expertly::hopper::gemv {

// Nothing, unless the operation has one token and fits the GPU in one round.
std::optional<Pass> plan_product(const LinearOp& op);

// Makes the norm part of a dense pass, if it can be.
bool take_in(Pass& pass, const NormOp& norm);

// A MoE layer as three passes: router, up and down.
struct LayerPlan {
  std::optional<Pass> router;
  Pass up, down;
  const float* logits = nullptr;  // the router's products; unless `up` has them, a kernel must choose first
  bool holds_shared = false;      // else the shared expert must have run before `up`

  LayerPlan(Carver& scratch, const MoeOp& op);

  static std::optional<LayerPlan> of(Carver& scratch, const MoeOp& op);
};

}  // namespace expertly::hopper::gemv
