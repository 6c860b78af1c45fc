#include "config/draft_spec.h"

#include <algorithm>

#include "checkpoint/safetensors.h"
#include "core/check.h"

namespace expertly {
namespace {

std::vector<Incoming> read_tensors(const std::filesystem::path& folder) {
  std::vector<Incoming> tensors = read_checkpoint(folder);
  std::erase_if(tensors,
                [](const Incoming& tensor) { return tensor.name == "t2d"; });  // only training needs it
  for (Incoming& tensor : tensors) {
    std::string& name = tensor.name;
    if (name == "d2t") tensor.tensor.shape.insert(tensor.tensor.shape.begin(), 1);  // a table of one row
    if (name.starts_with("model.")) name.erase(0, name.find('.') + 1);
    if (name.starts_with("midlayer.")) name.replace(0, name.find('.'), "layers.0");
    name.insert(0, kDraftPrefix);
  }
  return tensors;
}

ModelSpec read_layers(const Json& config, const std::filesystem::path& folder, const ModelSpec& model) {
  const std::string family = config.text("model_type");
  if (family != "llama" && family != "qwen3") config.reject("model_type", "llama or qwen3 for a draft");
  ModelSpec own = read_model_spec(config, folder, Scope::whole_model);
  EX_CHECK(own.vocab_size == model.vocab_size,
           "{}: the draft has a vocabulary of {} tokens, and the model one of {}", config.origin(),
           own.vocab_size, model.vocab_size);
  EX_CHECK(own.hidden_size == model.hidden_size,
           "{}: the draft has a hidden size of {}, and the model one of {}", config.origin(), own.hidden_size,
           model.hidden_size);
  for (const LayerSpec& layer : own.layers) {
    EX_CHECK(!layer.has_experts && std::get<GqaSpec>(layer.mixer).window == 0,
             "{}: a draft's layers cannot have experts or sliding windows", config.origin());
  }
  const ResidualSpec& residual = model.layers.front().residual;
  EX_CHECK(std::holds_alternative<PreNormSpec>(residual) || std::holds_alternative<SandwichSpec>(residual),
           "a separate draft cannot read the {} of this {} model",
           std::holds_alternative<AttentionResidualSpec>(residual) ? "attention residuals" : "wide residual",
           model.family);
  return own;
}

// `shift` is 1 where the ids name the layers whose outputs are read.
std::vector<int> checked_taps(const Json& config, const std::vector<int64_t>& ids, int shift,
                              const ModelSpec& model) {
  constexpr size_t kMaxTaps = 16;
  const int64_t depth = std::ssize(model.layers);
  EX_CHECK(!ids.empty() && ids.size() <= kMaxTaps,
           "{}: the draft reads {} of the model's layers, and must name 1 to {}", config.origin(), ids.size(),
           kMaxTaps);
  std::vector<int> taps;
  for (const int64_t id : ids) {
    EX_CHECK(id >= 0 && id <= depth - shift, "{}: the draft reads layer {}, and the model has {} layers",
             config.origin(), id, depth);
    taps.push_back(static_cast<int>(id) + shift);
  }
  return taps;
}

// SpecForge's configs count layers by their outputs, and those of vLLM's speculators by their inputs.
std::vector<int> eagle_taps(const Json& config, const ModelSpec& model) {
  const char* key = "eagle_aux_hidden_state_layer_ids";
  for (const Json& section : {config.object("eagle_config"), config.object("spec_config")}) {
    if (section.has({key, "target_layer_ids"}))
      return checked_taps(config, section.integers({key, "target_layer_ids"}), 1, model);
  }
  const int64_t depth = std::ssize(model.layers);
  return checked_taps(config,
                      config.has(key) ? config.integers(key) : std::vector<int64_t>{2, depth / 2, depth - 3},
                      0, model);
}

EagleSpec read_eagle(const Json& config, const std::filesystem::path& folder, const ModelSpec& model,
                     std::span<const Incoming> tensors) {
  const Json layers =
      config.has("transformer_layer_config") ? config.object("transformer_layer_config") : config;
  const auto flag = [&](const char* key) {
    return config.flag(key, config.object({"spec_config", "eagle_config"}).flag(key, false));
  };
  const auto has = [&](const char* name) {
    return std::ranges::count(tensors, kDraftPrefix + std::string(name), &Incoming::name) > 0;
  };
  EagleSpec spec{.own = read_layers(layers, folder, model),
                 .taps = eagle_taps(config, model),
                 .vocab_size = config.count("draft_vocab_size", model.vocab_size),
                 .has_embedding = has("embed_tokens.weight"),
                 .norms_each_tap = flag("fc_norm"),
                 .norms_all_taps = flag("norm_before_fc"),
                 .norms_residual = flag("norm_before_residual"),
                 .norms_output = flag("norm_output")};
  if (spec.own.layers.size() != 1) layers.reject("num_hidden_layers", "1 for an EAGLE-3 draft");
  const bool smaller = spec.vocab_size != model.vocab_size;
  spec.has_output_head = smaller || has("lm_head.weight");
  spec.maps_ids = smaller || has("d2t");
  EX_CHECK(!smaller || tensors.empty() || has("d2t"),
           "{}: draft_vocab_size is {}, and the draft has no tensor d2t", config.origin(), spec.vocab_size);
  return spec;
}

DflashSpec read_dflash(const Json& config, const std::filesystem::path& folder, const ModelSpec& model) {
  const Json section = config.object("dflash_config");
  const auto depth = static_cast<int>(model.layers.size());
  EX_CHECK(config.count("num_target_layers", depth) == depth,
           "{}: the draft was made for {} layers, and the model has {}", config.origin(),
           config.count("num_target_layers"), depth);
  if (section.has("projector_type")) section.reject("projector_type", "absent");
  DflashSpec spec{.own = read_layers(config, folder, model),
                  .taps = checked_taps(config, section.integers("target_layer_ids"), 1, model),
                  .block_size = (section.has("block_size") ? section : config).count("block_size", {}, 2),
                  .mask_token = section.count("mask_token_id", {}, 0)};
  if (spec.mask_token >= model.vocab_size) section.reject("mask_token_id", "in the vocabulary");
  return spec;
}

}  // namespace

DraftSpec read_draft(const std::filesystem::path& folder, const ModelSpec& model,
                     std::vector<Incoming>* tensors) {
  const Json config = Json::read(folder / "config.json");
  const bool is_dflash = config.has("dflash_config");
  const auto names_eagle = [](const std::string& name) { return name.find("Eagle3") != std::string::npos; };
  EX_CHECK(is_dflash || config.has("draft_vocab_size") ||
               std::ranges::any_of(config.texts("architectures"), names_eagle),
           "{} is neither an EAGLE-3 nor a DFlash draft", config.origin());
  const std::vector<Incoming> own = tensors ? read_tensors(folder) : std::vector<Incoming>();
  if (tensors) tensors->insert(tensors->end(), own.begin(), own.end());
  if (is_dflash) return read_dflash(config, folder, model);
  return read_eagle(config, folder, model, own);
}

}  // namespace expertly
