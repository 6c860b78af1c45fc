#pragma once

#include "expertly/llm.h"
#include "model/decoder.h"

namespace expertly {

// Of a decoder that was built on this layout, with or without memory.
ModelInfo describe(const Layout& layout, const Decoder& decoder, std::span<const Incoming> tensors);

// The config, with the options that change its layers.
ModelSpec spec_to_load(const std::filesystem::path& folder_or_config, const LlmOptions& options);

// Throws if the config alone shows that the model cannot have this cache format or this draft.
void check_options(const std::filesystem::path& config, const LlmOptions& options);

// The name and shape of each tensor in an unquantised checkpoint of this config, with the experts apart.
std::vector<std::pair<std::string, Shape>> needed_tensors(const std::filesystem::path& folder_or_config);

}  // namespace expertly
