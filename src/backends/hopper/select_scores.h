#pragma once

#include "backends/cuda/select.h"

namespace expertly::hopper {

// Gives the same bits as gpu::score_blocks, which it calls wherever that is as fast.
void score_blocks(const gpu::SelectRound& round, Stream stream);

}  // namespace expertly::hopper
