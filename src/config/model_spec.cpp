#include "config/model_spec.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/file.h"
#include "config/readers.h"
#include "core/check.h"

namespace expertly {
namespace {

using readers::norm_eps;
using readers::read_layer_list;
using readers::real;

constexpr int kMaxLayers = 512;

Activation read_activation(const Json& config, const Family& family) {
  const Json::Key key = {"mlp_hidden_act", "hidden_act", "hidden_activation"};
  const std::string name = config.text(key, family.defaults.activation);
  if (name == "relu2") return Activation::relu2();
  if (name == "silu" || name == "swish")
    return Activation::swiglu(real(config.positive("swiglu_limit", INFINITY)));
  if (name == "gelu") return Activation::geglu();
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::geglu_tanh();
  if (name != "situ") config.reject(key, "silu, gelu, gelu_pytorch_tanh, relu2 or situ");
  return Activation::situ(real(config.positive("activation_situ_beta", 1)),
                          real(config.positive("activation_situ_linear_beta", INFINITY)));
}

void read_decoder(const Json& config, const Family& family, ModelSpec& spec) {
  spec.vocab_size = config.count("vocab_size");
  spec.max_positions = config.count({"max_position_embeddings", "model_max_length"});
  spec.prediction_layers = config.count(
      {"num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers"}, 0, 0);
  for (LayerSpec& layer : spec.layers) {
    layer.residual = PreNormSpec{.eps = norm_eps(config, family)};
    layer.dense_bias = config.flag("mlp_bias", false);
    if (!layer.has_experts) layer.dense_size = config.count("intermediate_size");
  }
  family.mixers(config, family, spec);
}

// Either file may name an end token that the other leaves out.
void read_end_tokens(const Json& config, const std::filesystem::path& folder, ModelSpec& spec) {
  const auto add_those_of = [&](const Json& file) {
    for (const int64_t token : file.integers("eos_token_id")) {
      if (token >= 0 && token < spec.vocab_size && std::ranges::count(spec.end_tokens, token) == 0)
        spec.end_tokens.push_back(static_cast<int>(token));
    }
  };
  if (is_listed(folder / "generation_config.json"))
    add_those_of(Json::read(folder / "generation_config.json"));
  add_those_of(config);
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder_or_config, Scope scope) {
  std::error_code ignored;
  const bool is_file = std::filesystem::is_regular_file(folder_or_config, ignored);
  const std::filesystem::path folder = is_file ? folder_or_config.parent_path() : folder_or_config;
  return read_model_spec(Json::read(is_file ? folder_or_config : folder / "config.json"), folder, scope);
}

ModelSpec read_model_spec(const Json& outer, const std::filesystem::path& folder, Scope scope) {
  const Json config = outer.has("text_config") ? outer.object("text_config") : outer;
  const Family& family = find_family(outer, config, scope);

  ModelSpec spec;
  spec.family = family.model_type;
  spec.quantization = Quantization::read(outer, folder);
  spec.hidden_size = spec.moe.hidden_size = config.count("hidden_size");
  const auto listed = static_cast<int>(config.texts("layers_block_type").size());
  const int layers = config.count("num_hidden_layers", listed > 0 ? std::optional(listed) : std::nullopt);
  if (layers > kMaxLayers) config.reject("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
  spec.layers.resize(layers);
  spec.moe.activation = read_activation(config, family);
  spec.names = family.names;
  if (family.experts) family.experts(config, family, spec);
  if (family.fixed.transposed_by_transformers_4)
    spec.moe.fused_transposed = outer.text("transformers_version", "").starts_with("4.");
  read_layer_list(config, "mlp_layer_types", spec, [](LayerSpec& layer, const std::string& kind) {
    layer.has_experts = kind != "dense";
    layer.hashed = kind == "hash_moe";
  });
  if (scope == Scope::moe_blocks) return spec;

  read_decoder(config, family, spec);
  spec.tied_embeddings =
      outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings", family.defaults.tied));
  read_end_tokens(config, folder, spec);
  return spec;
}

}  // namespace expertly
