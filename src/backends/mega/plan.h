#pragma once

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"
#include "backends/mega/counters.h"

namespace expertly::mega {

// What one launch does. The router is BF16; the shared expert is BF16 or has the routed experts' format.
struct Plan {
  std::optional<RouteOp> route;
  gpu::Gemm router{};
  std::optional<gpu::MlpPlan> shared;
  gpu::ExpertsPlan experts;
  CounterLayout layout{};  // enough for any form
  int* counters = nullptr;

  Plan(Carver& scratch, const MoeOp& op, hopper::Form form = hopper::Form::streaming);
};

// By default, with as many thread blocks as the GPU holds.
template <Format kFormat>
void launch_layer(const Plan& plan, std::optional<int> blocks, Stream stream);

}  // namespace expertly::mega
