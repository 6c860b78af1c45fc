// The configs of Gemma 4.
#include <cmath>

#include "config/readers.h"
#include "config/rope.h"
#include "core/check.h"

namespace expertly::readers {
namespace {

// What transformers saves of a layer that differs from the rest. Its keys are padded with zeros to one
// length.
Json own_config(const Json& config, size_t layer) {
  const Json all = config.object("per_layer_config");
  for (const std::string& key : all.keys()) {
    if (key != fmt::format("{:0{}}", layer, key.size())) continue;
    const Json own = all.object(key);
    for (const std::string& name : own.keys()) {
      if (name != "head_dim" && name != "num_key_value_heads") own.reject(name, "absent");
    }
    return own;
  }
  return all.object("");
}

// Proportional RoPE has the frequencies of the whole head, of which all but the first few are zero.
RopeSpec rope_of(const Json& config, bool full, int width) {
  const Json rope = rope_parameters(config, full ? "full_attention" : "sliding_attention");
  const bool absent = rope.keys().empty();
  const double theta = rope.positive("rope_theta", full ? 1e6 : 1e4);
  const std::string type = rope.text("rope_type", full && absent ? "proportional" : "default");
  if (type != "default" && type != "proportional") rope.reject("rope_type", "default or proportional");
  RopeSpec spec = read_rope(config, rope.object(""), width, theta);
  if (type == "default") return spec;
  const double share = std::min(rope.positive("partial_rotary_factor", absent ? 0.25 : 1), 1.0);
  const int turning = static_cast<int>(share * width / 2);
  for (int i = 0; i < width / 2; ++i)
    spec.frequencies[i] *= i < turning ? real(1 / rope.positive("factor", 1)) : 0;
  if (!(spec.frequencies[0] > 0 && std::isfinite(spec.frequencies[0])))
    config.reject("rope_parameters", "such that some of a head rotates");
  return spec;
}

GqaSpec attention_of(const Json& config, const Family& family, const ModelSpec& spec, size_t layer,
                     bool full) {
  GqaSpec gqa = read_unrotated_gqa(config, family, spec);
  gqa.qk_norm = GqaSpec::QkNorm::each_head;
  gqa.norms_values = true;
  gqa.keys_are_values = full && config.flag("attention_k_eq_v", false);
  gqa.scale = 1;
  gqa.window = full ? 0 : config.count("sliding_window", 512);
  gqa.head_width = config.count("head_dim", 256);
  if (config.has("per_layer_config")) {
    const Json own = own_config(config, layer);
    gqa.head_width = own.count("head_dim", gqa.head_width);
    gqa.kv_heads = own.count("num_key_value_heads", gqa.kv_heads);
  } else if (full) {
    gqa.head_width = config.count("global_head_dim", 512);
    if (gqa.keys_are_values) gqa.kv_heads = config.count("num_global_key_value_heads", gqa.kv_heads);
  }
  EX_CHECK(
      gqa.heads % gqa.kv_heads == 0 && gqa.head_width % 16 == 0 &&
          int64_t{gqa.heads} * gqa.head_width <= Json::kMaxCount / 2,
      "{}: layer {} has {} heads and {} KV heads of {}; the KV heads must divide the heads, and the width "
      "be a multiple of 16",
      config.origin(), layer, gqa.heads, gqa.kv_heads, gqa.head_width);
  gqa.rope = rope_of(config, full, gqa.head_width);
  return gqa;
}

}  // namespace

void gemma4_experts(const Json& config, const Family& /*family*/, ModelSpec& spec) {
  if (!config.flag("enable_moe_block", false)) return;
  spec.moe.num_experts = config.count("num_experts");
  spec.moe.intermediate_size = config.count({"moe_intermediate_size", "expert_intermediate_size"});
  spec.moe.routing = {.top_k = config.count("top_k_experts"), .normalize = true};
  for (LayerSpec& layer : spec.layers) layer.has_experts = layer.beside_mlp = true;
}

void gemma4_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  if (config.count("hidden_size_per_layer_input", 256, 0) != 0)
    config.reject("hidden_size_per_layer_input", "0: embeddings for each layer are not supported");
  if (config.count("num_kv_shared_layers", 0, 0) != 0)
    config.reject("num_kv_shared_layers", "0: layers that share a cache are not supported");
  if (config.text("use_bidirectional_attention", "") == "all")
    config.reject("use_bidirectional_attention", "vision, or absent");
  if (spec.hidden_size % 8 != 0) config.reject("hidden_size", "a multiple of 8");

  const std::vector<std::string> kinds = config.texts("layer_types");
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& /*layer*/, const std::string& kind) {
    if (kind != "sliding_attention" && kind != "full_attention")
      config.reject("layer_types", "full_attention or sliding_attention");
  });
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    LayerSpec& layer = spec.layers[i];
    // transformers makes the last layer a full one, whatever the list says.
    const bool full = i + 1 == (kinds.empty() ? spec.layers.size() : kinds.size()) ||
                      (kinds.empty() ? i % 6 == 5 : kinds[i] == "full_attention");
    layer.mixer = attention_of(config, family, spec, i, full);
    layer.residual = SandwichSpec{norm_eps(config, family)};
    layer.dense_size = config.count("intermediate_size");
  }
  // The model was trained with this scale rounded.
  spec.embedding_scale = static_cast<float>(bf16(real(std::sqrt(spec.hidden_size))));
  if (config.has("final_logit_softcapping"))
    spec.logit_cap = real(config.positive("final_logit_softcapping"));
}

}  // namespace expertly::readers
