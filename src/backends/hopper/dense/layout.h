#pragma once

#include "backends/hopper/dense/params.h"

namespace expertly::hopper::dense {

// Divides the strips and the tokens among so many thread blocks, and their shared memory. False if they do
// not fit.
bool lay_out(Params& params, int blocks);

}  // namespace expertly::hopper::dense
