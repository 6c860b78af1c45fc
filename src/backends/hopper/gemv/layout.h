#pragma once

#include "backends/hopper/gemv/params.h"

namespace expertly::hopper::gemv {

// Divides the runs among so many thread blocks, and shared memory among the runs. False if they do not fit.
bool lay_out(Params& params, int blocks);

}  // namespace expertly::hopper::gemv
