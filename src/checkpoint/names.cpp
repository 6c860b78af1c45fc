#include "checkpoint/names.h"

#include <algorithm>
#include <span>
#include <utility>

namespace expertly {
namespace {

using Spelling = std::pair<std::string_view, std::string_view>;

// Applied in order, to a name with a dot at each end, so that only whole components match.
constexpr Spelling kPrefixes[] = {{".backbone.", ".model."},
                                  {".language_model.", "."},
                                  {".model.language_model.", ".model."},
                                  {".model.mtp.", ".mtp."},
                                  {".layers.", ".model.layers."},
                                  {".embed.", ".model.embed_tokens."},
                                  {".model.embed.", ".model.embed_tokens."},
                                  {".norm.", ".model.norm."},
                                  {".head.", ".lm_head."}};
constexpr Spelling kComponents[] = {
    {".block_sparse_moe.", ".mlp."},
    {".feed_forward.", ".mlp."},
    {".ffn.", ".mlp."},
    {".mixer.", ".mlp."},
    {".moe.experts.", ".experts."},
    {".embeddings.", ".embed_tokens."},
    {".norm_f.", ".norm."},
    {".forget_gate.", "."},
    {".fc1_latent_proj.", ".routed_expert_down_proj."},
    {".fc2_latent_proj.", ".routed_expert_up_proj."},
    {".shared_mlp.input_linear.", ".mlp.shared_experts.gate_up_proj."},
    {".shared_mlp.output_linear.", ".mlp.shared_experts.down_proj."},
    {".shared_mlp.", ".mlp.shared_experts."},
    {".w1.", ".gate_proj."},
    {".w3.", ".up_proj."},
    {".w2.", ".down_proj."},
    {".router.layer.", ".gate."},
    {".router.", ".gate."},
    {".shared_expert.", ".shared_experts."},
    {".input_linear.", ".experts.gate_up_proj."},
    {".output_linear.", ".experts.down_proj."},
    {".gate.e_score_correction_bias.", ".e_score_correction_bias."},
    {".experts.e_score_correction_bias.", ".e_score_correction_bias."},
    // DeepSeek-V4's files and its live model differ in nearly every name.
    {".attn.", ".self_attn."},
    {".self_attn.norm.", ".self_attn.kv_norm."},  // as transformers saves it
    {".attn_norm.", ".input_layernorm."},
    {".ffn_norm.", ".post_attention_layernorm."},
    {".attn_sink.", ".sinks."},
    {".wq_a.", ".q_a_proj."},
    {".wq_b.", ".q_b_proj."},
    {".wkv.", ".kv_proj."},
    {".wgate.", ".gate_proj."},
    {".wo_a.", ".o_a_proj."},
    {".wo_b.", ".o_b_proj."},
    {".q_a_norm.", ".q_norm."},
    {".ape.", ".position_bias."},
    {".compressor.indexer.", ".indexer."},
    {".indexer.compressor.", ".indexer."},
    {".indexer.scorer.", ".indexer."},
    {".indexer.norm.", ".indexer.kv_norm."},
    {".compressor.norm.", ".compressor.kv_norm."},
    {".topk.tid2eid.", ".gate.tid2eid."},  // as miles sends it
};

// The first match wins. Fused tensors are parameters, not modules, so their suffixes have no dot.
constexpr std::pair<std::string_view, Role> kSuffixes[] = {
    {".weight_packed", Role::weight},
    {".qweight", Role::weight},
    {".weight_scale_inv", Role::scale},
    {".weight_scale", Role::scale},
    {".scale", Role::scale},
    {".scales", Role::scale},
    {".weight_scale_2", Role::global_scale},
    {".weight_global_scale", Role::inverse_global_scale},
    {".bias", Role::bias},
    {".weight_shape", Role::unused},
    {".inv_freq", Role::unused},
    // adopt_gptq has seen that these say nothing.
    {".qzeros", Role::unused},
    {".weight_zero_point", Role::unused},
    {".g_idx", Role::unused},
    {".weight_g_idx", Role::unused},
    // Of activations and the KV cache, as Mistral, Intel and ModelOpt spell them.
    {".qscale_act", Role::unused},
    {".scale_input", Role::unused},
    {".k_proj.k_bias", Role::unused},
    {".v_proj.v_bias", Role::unused},
};
constexpr std::pair<std::string_view, Role> kFusedSuffixes[] = {
    {"_blocks", Role::weight},
    {"_scales", Role::scale},
    {"_scale_inv", Role::scale},
    {"_weight_scale", Role::scale},
    {"_weight_scale_2", Role::global_scale},
    {"_bias", Role::bias},
};

// Most producers name the quantisation of activations and of the KV cache by a subject and a measure, as in
// q_scale, down_proj_input_scale or k_bmm_quantizer._amax.
constexpr std::string_view kStacks[] = {"gate_up_proj_", "gate_proj_", "up_proj_",
                                        "down_proj_",    "w13_",       "w2_"};
constexpr std::string_view kSubjects[] = {"input",   "output",  "act",     "activation", "q",
                                          "k",       "v",       "kv",      "prob",       "prob_output",
                                          "softmax", "k_cache", "v_cache", "kv_cache"};
constexpr std::string_view kMeasures[] = {"scale",        "scale_inv",  "scale_ub", "scale_2",
                                          "global_scale", "zero_point", "amax",     "_amax"};

bool calibrates_activations(std::string_view name) {
  std::string_view leaf = name.substr(name.rfind('.') + 1);
  const auto is_measure = [](std::string_view word) { return std::ranges::count(kMeasures, word) > 0; };
  if (name.substr(0, name.size() - leaf.size()).ends_with("_quantizer."))
    return is_measure(leaf) && name.find("weight_quantizer") == std::string::npos;
  for (const std::string_view stack : kStacks) {
    if (leaf.starts_with(stack)) leaf.remove_prefix(stack.size());
  }
  return std::ranges::any_of(kSubjects, [&](std::string_view subject) {
    return leaf.starts_with(subject) && leaf.substr(subject.size()).starts_with('_') &&
           is_measure(leaf.substr(subject.size() + 1));
  });
}

}  // namespace

std::string canonical_module(std::string_view module) {
  std::string name(module.size() + 2, '.');
  module.copy(name.data() + 1, module.size());
  // A refit spells tens of thousands of names, so this is one pass, and one letter rules out most spellings.
  const auto respell = [&](size_t dot, std::span<const Spelling> spellings) {
    for (const auto& [from, to] : spellings) {
      if (name[dot + 1] == from[1] && std::string_view(name).substr(dot).starts_with(from))
        name.replace(dot, from.size(), to);
    }
  };
  respell(0, kPrefixes);
  for (size_t at = 0; at < name.size(); ++at) {
    if (name[at] == '.') respell(at, kComponents);
  }
  return name.substr(1, std::max<size_t>(name.size(), 2) - 2);
}

TensorName parse_name(std::string_view name) {
  constexpr std::string_view kWeight = ".weight";
  if (name.ends_with(kWeight))
    return {canonical_module(name.substr(0, name.size() - kWeight.size())), Role::weight};
  if (name.ends_with(".router.scale")) return {canonical_module(name), Role::weight};  // Gemma 4's gain
  if (calibrates_activations(name)) return {canonical_module(name), Role::unused};
  for (const auto& [suffix, role] : kSuffixes) {
    if (name.ends_with(suffix)) return {canonical_module(name.substr(0, name.size() - suffix.size())), role};
  }
  for (const auto& [suffix, role] : kFusedSuffixes) {
    const std::string_view stem = name.substr(0, name.size() - std::min(name.size(), suffix.size()));
    if (name.ends_with(suffix) && stem.ends_with("_proj")) return {canonical_module(stem), role};
  }
  return {canonical_module(name), Role::weight};
}

}  // namespace expertly
