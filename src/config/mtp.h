// The multi-token-prediction heads that checkpoints carry beside their layers.
#pragma once

#include <optional>
#include <span>

#include "checkpoint/incoming.h"
#include "config/model_spec.h"

namespace expertly {

// A head's modules, by name. Only its first layer has a mixer, which is attention.
struct MtpSpec {
  std::string embedding_norm, hidden_norm, projection, output_norm;
  std::vector<std::pair<std::string, LayerSpec>> layers;  // each with the prefix of its tensors
};

// The checkpoint's first head, if it has one that can run. Many configs announce a head that the files lack,
// and Qwen3-Next's has one unannounced, so the config decides only when there are no tensors.
std::optional<MtpSpec> find_mtp(const ModelSpec& spec, std::span<const Incoming> tensors);

// The same, but it throws if there is none, and says why.
MtpSpec require_mtp(const ModelSpec& spec, std::span<const Incoming> tensors);

}  // namespace expertly
