// Symmetric GPTQ without activation order holds the same codes and scales as compressed-tensors' INT4,
// transposed.
#pragma once

#include "checkpoint/incoming.h"

namespace expertly {

// Makes `qweight` and `scales` views with a row for each output. Zero points and group indices are never
// used, so this reads them, and throws unless they are those of such a checkpoint. Other tensors stay as they
// are.
void adopt_gptq(Incoming& incoming);

}  // namespace expertly
