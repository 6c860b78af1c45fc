// Decides which MoE layers the single-token kernel takes, and describes their launches.
#pragma once

#include <optional>

#include "backends/hopper/gemv/params.h"

namespace expertly::hopper::gemv {

// The shared expert needs no routing, so it runs one launch ahead of the others, while memory would idle.
struct LayerPlan {
  std::optional<LinearOp> router;
  std::optional<LinearOp> shared_up;  // with none, the whole shared expert must have run before `up`
  Params up, down;                    // unless they have the logits, a kernel must choose the experts first

  LayerPlan(Carver& scratch, const MoeOp& op);

  static std::optional<LayerPlan> of(Carver& scratch, const MoeOp& op);
};

}  // namespace expertly::hopper::gemv
