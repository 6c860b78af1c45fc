// Decides which operations the single-token kernel takes, and describes their launches.
#pragma once

#include "backends/hopper/gemv/params.h"

namespace expertly::hopper::gemv {

// Returns nothing, unless the operation has one token and fits the GPU in one wave.
std::optional<Params> plan_product(const LinearOp& op);

// The same for two products in one launch. Neither may touch what the other writes.
std::optional<Params> plan_products(const LinearOp& first, const LinearOp& second);

// Fuses the norm into a dense launch. False, with nothing changed, if it cannot.
bool take_in(Params& params, const NormOp& norm);

// A MoE layer as three launches: router, up and down.
struct LayerPlan {
  std::optional<Params> router;
  Params up, down;
  const float* logits = nullptr;  // the router's raw output; unless `up` has it, a kernel must choose first
  bool holds_shared = false;      // else the shared expert must have run before `up`

  LayerPlan(Carver& scratch, const MoeOp& op);

  static std::optional<LayerPlan> of(Carver& scratch, const MoeOp& op);
};

}  // namespace expertly::hopper::gemv
