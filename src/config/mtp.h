// The multi-token-prediction heads that checkpoints carry beside their layers.
#pragma once

#include <optional>
#include <span>

#include "checkpoint/incoming.h"
#include "config/model_spec.h"

namespace expertly {

// A head's modules, by name. Only its first layer has a mixer, which is attention.
struct MtpSpec {
  // A head that reads all the streams of a wide residual. Its `projection` takes each of those by itself.
  struct Wide {
    std::string embedding_projection;
    std::string ending;              // the prefix of the tensors that make one stream of them again
    bool norms_each_stream = false;  // with one gain for all; or else they are normalised as one vector
  };

  std::string embedding_norm, hidden_norm, projection;
  std::string output_norm{};                              // unless it is wide
  std::vector<std::pair<std::string, LayerSpec>> layers;  // each with the prefix of its tensors
  float eps = 0;
  bool zero_centred = false;  // its norms' weights are stored less 1
  std::optional<Wide> wide{};
};

// The checkpoint's first head, if it has one that can run. Many configs announce a head that the files lack,
// and Qwen3-Next's has one unannounced, so the config decides only when there are no tensors.
std::optional<MtpSpec> find_mtp(const ModelSpec& spec, std::span<const Incoming> tensors);

// The same, but it throws if there is none, and says why.
MtpSpec require_mtp(const ModelSpec& spec, std::span<const Incoming> tensors);

}  // namespace expertly
