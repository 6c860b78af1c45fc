// Divides a launch's work among the SMs, and each SM's shared memory among its buffers.
#pragma once

#include "backends/hopper/skinny/params.h"

namespace expertly::hopper::skinny {

// Fills in all but the problems' `gemm`, `routed` and `pairs_per_row`, for at most so many thread blocks.
// False if a problem does not fit.
bool lay_out(Params& params, int blocks);

}  // namespace expertly::hopper::skinny
