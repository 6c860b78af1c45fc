// The functions that the family table names. Each reads one kind of config, and tests no family's name.
#pragma once

#include <algorithm>

#include "config/families.h"

namespace expertly::readers {

using Reader = std::remove_pointer_t<Family::Reader>;

Reader plain_experts, phi_experts, minimax_experts, qwen_experts, deepseek_experts, deepseek_v4_experts,
    kimi_linear_experts, gpt_oss_experts, laguna_experts, llama4_experts, nemotron_experts,
    granite_hybrid_experts;
Reader llama_mixers, mixtral_mixers, granite_mixers, olmoe_mixers, qwen2_mixers, qwen3_mixers, gpt_oss_mixers,
    glm_mixers, minimax_mixers, deepseek_mixers;
Reader qwen3_dense_mixers, qwen3_5_mixers, qwen3_next_mixers, kimi_linear_mixers, laguna_mixers,
    nemotron_mixers, granite_hybrid_mixers;
Reader deepseek_v32_mixers, glm_dsa_mixers, glm5_next_mixers, deepseek_v4_mixers;
Reader gemma4_experts, gemma4_mixers, qwen4_mixers;

// These give every layer a wide residual. The second also reads the n-gram embeddings.
void read_hyper_connections(const Json& config, const Family& family, ModelSpec& spec,
                            HyperSpec::Ending ending);
void read_gated_residual(const Json& config, const Family& family, ModelSpec& spec);

// Refuses what no backend runs, and cuts the budget to what the longest context can use.
void check_indexer(const Json& config, const Json::Key& budget_key, const ModelSpec& spec,
                   IndexerSpec& indexer);

GqaSpec read_gqa(const Json& config, const Family& family, const ModelSpec& spec);
MlaSpec read_mla(const Json& config, const Family& family, int least_rotary = 2);
KdaSpec read_kda(const Json& config, const Family& family, int usual_heads);

// read_gqa in two steps, for a RoPE that is absent, or in a section of its own. `share` of each head rotates.
GqaSpec read_unrotated_gqa(const Json& config, const Family& family, const ModelSpec& spec);
void rotate(GqaSpec& gqa, const Json& config, const Json& rope, double theta, double share);

// M for Mamba-2, * for attention, E for experts and - for an MLP, for at least this many layers.
std::vector<char> nemotron_pattern(const Json& config, size_t layers);

inline float real(double value) { return static_cast<float>(value); }

inline float norm_eps(const Json& config, const Family& family) {
  return real(config.positive({"rms_norm_eps", "layer_norm_epsilon"}, family.defaults.eps));
}

// Calls set(layer, its entry) if the config has this list.
template <class Set>
void read_layer_list(const Json& config, const char* key, ModelSpec& spec, const Set& set) {
  const std::vector<std::string> kinds = config.texts(key);
  if (!kinds.empty() && kinds.size() < spec.layers.size())
    config.reject(key, "as long as the model has layers");
  for (size_t i = 0; i < std::min(kinds.size(), spec.layers.size()); ++i) set(spec.layers[i], kinds[i]);
}

}  // namespace expertly::readers
