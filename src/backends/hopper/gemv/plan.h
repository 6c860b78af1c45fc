// Decides which MoE layers the single-token kernel takes, and describes their launches.
#pragma once

#include <optional>

#include "backends/hopper/gemv/params.h"
#include "ops/program.h"

namespace expertly::hopper::gemv {

struct LayerPlan {
  std::optional<LinearOp> router;
  std::optional<Op> ahead;  // what of the shared expert must run before `up`, for lack of warps
  Params up, down;          // unless they have the logits, a kernel must choose the experts first

  LayerPlan(Carver& scratch, const MoeOp& op);

  static std::optional<LayerPlan> of(Carver& scratch, const MoeOp& op);
};

}  // namespace expertly::hopper::gemv
