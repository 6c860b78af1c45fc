#pragma once

#include "config/model_spec.h"
#include "weights/slots.h"

namespace expertly {

// What is suspicious about the tensors of a model, or of one block, whose routers choose experts.
std::vector<std::string> router_warnings(const ModelSpec& spec, const SlotTable& table,
                                         std::span<const Incoming> tensors);

}  // namespace expertly
