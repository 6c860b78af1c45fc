#include "config/model_spec.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/file.h"
#include "config/families.h"
#include "core/check.h"

namespace expertly {
namespace {

constexpr int kMaxLayers = 512;

Activation read_activation(const Json& config) {
  const std::string name = config.text("hidden_act", "silu");
  if (name == "silu" || name == "swish")
    return Activation::swiglu(real(config.positive("swiglu_limit", INFINITY)));
  if (name == "gelu") return Activation::geglu();
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::geglu_tanh();
  if (name != "situ") config.reject("hidden_act", "silu, gelu, gelu_pytorch_tanh or situ");
  return Activation::situ(real(config.positive("activation_situ_beta", 1)),
                          real(config.positive("activation_situ_linear_beta", INFINITY)));
}

void read_decoder(const Json& config, const Family& family, ModelSpec& spec) {
  spec.vocab_size = config.count("vocab_size");
  spec.max_positions = config.count("max_position_embeddings");
  spec.prediction_layers =
      config.count({"num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"}, 0, 0);
  spec.eps = real(config.positive("rms_norm_eps", family.default_eps));
  spec.tied_embeddings = config.flag("tie_word_embeddings", false);
  spec.dense_bias = config.flag("mlp_bias", false);
  if (!std::ranges::all_of(spec.layers, &LayerSpec::has_experts))
    spec.dense_size = config.count("intermediate_size");
  family.decoder(config, spec);

  const AttentionSpec& attention = spec.attention;
  const int64_t widest = attention.head_width +
                         (attention.latent ? attention.latent->kv_rank + attention.latent->value_width : 0);
  if (attention.heads * widest > Json::kMaxCount) config.reject("num_attention_heads", "smaller");
  // These are worked out from several keys, each of which may be in range.
  EX_CHECK(std::isfinite(attention.scale) && std::isfinite(attention.rope.amplitude),
           "{}: the RoPE scaling's mscale keys give attention a scale that is not finite", config.origin());
  if (!std::isfinite(spec.logit_scale)) config.reject("logits_scaling", "larger");
}

void read_end_tokens(const Json& config, const std::filesystem::path& folder, ModelSpec& spec) {
  std::vector<int64_t> end_tokens = config.integers("eos_token_id");
  if (is_listed(folder / "generation_config.json")) {
    const Json generation = Json::read(folder / "generation_config.json");
    if (generation.has("eos_token_id")) end_tokens = generation.integers("eos_token_id");
  }
  for (const int64_t token : end_tokens) {
    if (token >= 0 && token < spec.vocab_size) spec.end_tokens.push_back(static_cast<int>(token));
  }
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder_or_config, Scope scope) {
  std::error_code ignored;
  const bool is_file = std::filesystem::is_regular_file(folder_or_config, ignored);
  const std::filesystem::path folder = is_file ? folder_or_config.parent_path() : folder_or_config;
  const Json outer = Json::read(is_file ? folder_or_config : folder / "config.json");
  const Json config = outer.has("text_config") ? outer.object("text_config") : outer;
  const Family& family = find_family(config, scope);

  ModelSpec spec;
  spec.family = family.model_type;
  spec.quantization = Quantization::read(outer, folder);
  spec.hidden_size = spec.moe.hidden_size = config.count("hidden_size");
  if (config.count("num_hidden_layers") > kMaxLayers)
    config.reject("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
  spec.layers.resize(config.count("num_hidden_layers"));
  spec.moe.activation = read_activation(config);
  family.experts(config, spec);
  // transformers 4 saved this family's experts the other way round.
  if (spec.family == "qwen3_vl_moe_text")
    spec.moe.fused_transposed = outer.text("transformers_version", "").starts_with("4.");
  read_layer_list(config, "mlp_layer_types", spec, [](LayerSpec& layer, const std::string& kind) {
    layer.has_experts = kind != "dense";
    layer.hashed = kind == "hash_moe";
  });
  if (scope == Scope::moe_blocks) return spec;

  read_decoder(config, family, spec);
  read_end_tokens(config, folder, spec);
  return spec;
}

}  // namespace expertly
