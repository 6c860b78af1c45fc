// Which products and experts the narrow GEMM takes, and their launches.
#pragma once

#include <optional>

#include "backends/hopper/narrow/params.h"
#include "backends/hopper/prepare.h"

namespace expertly::hopper::narrow {

// Whether it is quicker than every other kernel.
bool suits(const LinearOp& op);

// Whether it can run them, and is quicker than the tiled GEMM.
bool suits(const ExpertsOp& op);

void launch(const gpu::Gemm& dense, Stream stream);

struct LayerPlan {
  gpu::ExpertsPlan experts;
  std::optional<gpu::MlpPlan> shared;  // if it can share their launch
  PrepareOp prepare;                   // must run first; it has no routing

  // `rounded`, if it has rows, is an FP8 copy of the experts' x.
  LayerPlan(Carver& scratch, const MoeOp& op, const gpu::QuantizeOp& rounded = {});
};

// Launches `blocks` thread blocks, or by default one for each SM.
void launch(const LayerPlan& plan, std::optional<int> blocks, Stream stream);

}  // namespace expertly::hopper::narrow
