// The hopper and mega backends run on Hopper alone. The cuda backend runs on every GPU from Ampere on.
#pragma once

#include "ops/backend.h"

namespace expertly {

bool is_hopper(Device device);
const Backend& cuda_backend();

}  // namespace expertly
