#include "config/mtp.h"

#include <algorithm>

#include "checkpoint/names.h"
#include "core/check.h"

namespace expertly {
namespace {

bool attends(const LayerSpec& layer) {
  return layer.has_mixer &&
         (std::holds_alternative<GqaSpec>(layer.mixer) || std::holds_alternative<MlaSpec>(layer.mixer) ||
          std::holds_alternative<CompressedSpec>(layer.mixer));
}

// A head has an indexer of its own, and neither a table of experts nor an n-gram embedding.
LayerSpec for_a_head(LayerSpec layer, const ModelSpec& spec) {
  layer.mixer = spec.mtp_mixer.value_or(layer.mixer);
  if (auto* mla = std::get_if<MlaSpec>(&layer.mixer); mla && mla->indexer) mla->indexer->shared = false;
  layer.hashed = false;
  layer.ngram.reset();
  return layer;
}

// A head's layers are like the model's last of their kinds.
std::optional<MtpSpec> head_of_family(const ModelSpec& spec) {
  const auto attention = std::find_if(spec.layers.rbegin(), spec.layers.rend(), attends);
  const auto experts =
      std::find_if(spec.layers.rbegin(), spec.layers.rend(), std::mem_fn(&LayerSpec::has_experts));
  if (attention == spec.layers.rend()) return {};
  LayerSpec own = for_a_head(*attention, spec);
  const float eps = std::visit([](const auto& residual) { return residual.eps; }, own.residual);
  switch (spec.mtp_kind) {
    case MtpKind::deepseek: {
      const std::string layer = fmt::format("model.layers.{}.", spec.layers.size());
      own.residual = PreNormSpec{eps};  // even where the model has hyper-connections
      return MtpSpec{.embedding_norm = layer + "enorm",
                     .hidden_norm = layer + "hnorm",
                     .projection = layer + "eh_proj",
                     .output_norm = layer + "shared_head.norm",
                     .layers = {{layer, own}},
                     .eps = eps};
    }
    case MtpKind::qwen:
      return MtpSpec{.embedding_norm = "mtp.pre_fc_norm_embedding",
                     .hidden_norm = "mtp.pre_fc_norm_hidden",
                     .projection = "mtp.fc",
                     .output_norm = "mtp.norm",
                     .layers = {{"mtp.layers.0.", own}},
                     .eps = eps,
                     .zero_centred = true};
    case MtpKind::nemotron:
      if (experts == spec.layers.rend()) return {};
      return MtpSpec{.embedding_norm = "mtp.layers.0.enorm",
                     .hidden_norm = "mtp.layers.0.hnorm",
                     .projection = "mtp.layers.0.eh_proj",
                     .output_norm = "mtp.layers.1.final_layernorm",
                     .layers = {{"mtp.layers.0.", own}, {"mtp.layers.1.", *experts}},
                     .eps = eps};
    case MtpKind::deepseek_v4:
      return MtpSpec{.embedding_norm = "mtp.0.enorm",
                     .hidden_norm = "mtp.0.hnorm",
                     .projection = "mtp.0.h_proj",
                     .layers = {{"mtp.0.", own}},
                     .eps = eps,
                     .wide = MtpSpec::Wide{"mtp.0.e_proj", "mtp.0.", true}};
    case MtpKind::qwen4:
      // vLLM and SGLang normalise the streams as one vector. transformers normalises each by itself.
      return MtpSpec{.embedding_norm = "mtp.pre_fc_norm_embedding",
                     .hidden_norm = "mtp.pre_fc_norm_hidden",
                     .projection = "mtp.fc_hidden",
                     .layers = {{"mtp.layers.0.", own}},
                     .eps = eps,
                     .zero_centred = true,
                     .wide = MtpSpec::Wide{"mtp.fc_embedding", "mtp.", false}};
    default: return {};
  }
}

}  // namespace

std::optional<MtpSpec> find_mtp(const ModelSpec& spec, std::span<const Incoming> tensors) {
  std::optional<MtpSpec> head = head_of_family(spec);
  if (!head) return {};
  const auto is_projection = [&](const Incoming& tensor) {
    return parse_name(tensor.name).module == head->projection;
  };
  const bool present =
      tensors.empty() ? spec.prediction_layers > 0 : std::ranges::any_of(tensors, is_projection);
  return present ? head : std::nullopt;
}

MtpSpec require_mtp(const ModelSpec& spec, std::span<const Incoming> tensors) {
  if (std::optional<MtpSpec> head = find_mtp(spec, tensors)) return *head;
  const std::optional<MtpSpec> expected = head_of_family(spec);
  fail("draft 'mtp' needs a multi-token-prediction head, and {}; draft 'lookup' needs none",
       !expected         ? fmt::format("the engine runs none for this {} model", spec.family)
       : tensors.empty() ? "the config announces none"
                         : fmt::format("the checkpoint has no {}.weight", expected->projection));
}

}  // namespace expertly
