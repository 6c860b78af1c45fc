// Chooses the Hopper GEMM's tiles.
#pragma once

#include <optional>

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

gpu::Tiling tiling_of(std::span<const Weights> products, Form form);

// One tiling for a chain of GEMMs. `tokens` are spread over the experts if `routed`, and else all of them go
// to each expert.
gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed,
                          std::optional<Form> fixed);

}  // namespace expertly::hopper
