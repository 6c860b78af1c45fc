#include "config/mtp.h"

#include <algorithm>

#include "checkpoint/names.h"
#include "core/check.h"

namespace expertly {
namespace {

bool attends(const LayerSpec& layer) {
  return layer.has_mixer &&
         (std::holds_alternative<GqaSpec>(layer.mixer) || std::holds_alternative<MlaSpec>(layer.mixer));
}

// A head's layers are like the model's last of their kinds.
std::optional<MtpSpec> head_of_family(const ModelSpec& spec) {
  const auto attention = std::find_if(spec.layers.rbegin(), spec.layers.rend(), attends);
  const auto experts =
      std::find_if(spec.layers.rbegin(), spec.layers.rend(), std::mem_fn(&LayerSpec::has_experts));
  if (attention == spec.layers.rend()) return {};
  switch (spec.mtp_kind) {
    case MtpKind::deepseek: {
      const std::string layer = fmt::format("model.layers.{}.", spec.layers.size());
      LayerSpec own = *attention;
      if (auto* mla = std::get_if<MlaSpec>(&own.mixer); mla && mla->indexer) mla->indexer->shared = false;
      return MtpSpec{
          layer + "enorm", layer + "hnorm", layer + "eh_proj", layer + "shared_head.norm", {{layer, own}}};
    }
    case MtpKind::qwen:
      return MtpSpec{"mtp.pre_fc_norm_embedding",
                     "mtp.pre_fc_norm_hidden",
                     "mtp.fc",
                     "mtp.norm",
                     {{"mtp.layers.0.", *attention}}};
    case MtpKind::nemotron:
      if (experts == spec.layers.rend()) return {};
      return MtpSpec{"mtp.layers.0.enorm",
                     "mtp.layers.0.hnorm",
                     "mtp.layers.0.eh_proj",
                     "mtp.layers.1.final_layernorm",
                     {{"mtp.layers.0.", *attention}, {"mtp.layers.1.", *experts}}};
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
