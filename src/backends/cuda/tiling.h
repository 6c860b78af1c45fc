// Chooses the portable GEMM's tiles.
#pragma once

#include <optional>
#include <span>

#include "backends/cuda/tiles.h"

namespace expertly::portable {

// One tiling for a chain of GEMMs. `tokens` are spread over the experts if `routed`, and else all of them go
// to each expert.
gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed,
                          std::optional<Form> fixed);

}  // namespace expertly::portable
