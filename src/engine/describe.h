#pragma once

#include "expertly/llm.h"
#include "model/decoder.h"

namespace expertly {

// Lays the model out without memory, and checks the tensors, if any, against it.
ModelInfo describe(const ModelSpec& spec, const FormatChooser& formats, std::span<const Incoming> tensors);

}  // namespace expertly
