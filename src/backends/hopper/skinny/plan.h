// Decides which operations the skinny GEMM takes, and describes their launches.
#pragma once

#include "backends/hopper/skinny/params.h"

namespace expertly::hopper::skinny {

// One dense product, or two in one launch. Nothing, if the tiled GEMM suits them better.
std::optional<Params> plan_products(const LinearOp& first, const LinearOp* second = nullptr);

// A MoE layer: the router's product, `up`, `down`, and the sum over each token's experts.
struct LayerPlan {
  std::optional<LinearOp> router;
  Params up, down;  // unless they have the logits, a kernel must choose the experts first
  gpu::CombineOp combine;
  bool holds_shared = false;  // else the shared expert must have run before `up`

  LayerPlan(Carver& scratch, const MoeOp& op);

  static std::optional<LayerPlan> of(Carver& scratch, const MoeOp& op);
};

}  // namespace expertly::hopper::skinny
