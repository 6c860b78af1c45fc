#pragma once

#include "checkpoint/model_spec.h"
#include "checkpoint/slots.h"

namespace expertly {

// What is suspicious about the tensors of a model, or of one block, whose routers choose experts.
std::vector<std::string> router_warnings(const ModelSpec& spec, const SlotTable& table,
                                         std::span<const Incoming> tensors);

}  // namespace expertly
