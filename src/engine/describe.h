#pragma once

#include "expertly/llm.h"
#include "model/decoder.h"

namespace expertly {

// Of a decoder that was built on this layout, with or without memory.
ModelInfo describe(const Layout& layout, const Decoder& decoder, std::span<const Incoming> tensors);

// Lays the model out without memory, and checks the tensors, if any, against it.
ModelInfo describe(const ModelSpec& spec, const FormatChooser& formats, std::span<const Incoming> tensors);

}  // namespace expertly
