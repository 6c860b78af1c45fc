// Decides which products the dense kernel takes, and describes their launches.
#pragma once

#include <optional>

#include "backends/hopper/dense/params.h"

namespace expertly::hopper::dense {

// One product, or two in one launch. Returns nothing unless the kernel suits them.
std::optional<Params> plan_products(const LinearOp& first, const LinearOp* second = nullptr);

// A router's product and a neighbour, in a launch that starts beside the one before it.
std::optional<Params> plan_router(const LinearOp& router, const LinearOp& beside);

// Fuses the norm in front. False, with nothing changed, if it cannot.
bool take_in(Params& params, const NormOp& norm);

}  // namespace expertly::hopper::dense
