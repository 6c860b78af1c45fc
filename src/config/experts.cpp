// What each kind of config says of its MoE blocks.
#include "config/readers.h"

namespace expertly::readers {

using Scoring = Routing::Scoring;

void plain_experts(const Json& config, const Family& /*family*/, ModelSpec& spec) {
  spec.moe.num_experts = config.count({"n_routed_experts", "num_experts", "num_local_experts"});
  spec.moe.intermediate_size = config.count({"moe_intermediate_size", "intermediate_size"});
  spec.moe.routing.top_k = config.count({"num_experts_per_tok", "num_experts_per_token"});
  spec.moe.routing.normalize = true;
  for (LayerSpec& layer : spec.layers) layer.has_experts = true;
}

void phi_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  spec.moe.routing = {.top_k = spec.moe.routing.top_k,
                      .scoring = Scoring::sparse_mixer,
                      .jitter = real(config.number("router_jitter_noise", 0.01))};
}

void minimax_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  spec.moe.routing.scoring = Scoring::sigmoid;
  spec.expects_correction_bias = true;
}

void qwen_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  spec.moe.routing.normalize =
      family.fixed.normalizes_top_k || config.flag("norm_topk_prob", family.defaults.norm_topk_prob);
  spec.moe.shared_size = config.count("shared_expert_intermediate_size", 0, 0);
  spec.moe.shared_gate = spec.moe.shared_size > 0;
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  const int step = config.count("decoder_sparse_step", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    spec.layers[i].has_experts = (i + 1) % step == 0 && std::ranges::count(dense, i) == 0;
}

// The keys decide. The family only supplies those that are absent.
void deepseek_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  const Family::Defaults& usual = family.defaults;
  const std::string usual_method = config.text("topk_method", usual.topk_method);
  const Json::Key scoring_key = {"scoring_func", "moe_router_activation_func"};
  const std::string scoring = config.text(scoring_key, usual.scoring                ? usual.scoring
                                                       : usual_method == "noaux_tc" ? "sigmoid"
                                                                                    : "softmax");
  const std::string method = config.text("topk_method", scoring == "softmax" ? "greedy" : "noaux_tc");
  if (scoring != "softmax" && scoring != "sigmoid" && scoring != "sqrtsoftplus")
    config.reject(scoring_key, "softmax, sigmoid or sqrtsoftplus");
  if (method != "greedy" && method != "group_limited_greedy" && method != "noaux_tc") {
    config.reject("topk_method", "greedy, group_limited_greedy or noaux_tc");
  }

  Routing& rule = spec.moe.routing;
  rule.scoring = scoring == "softmax"   ? Scoring::softmax
                 : scoring == "sigmoid" ? Scoring::sigmoid
                                        : Scoring::sqrt_softplus;
  rule.normalize = config.flag({"norm_topk_prob", "moe_renormalize"}, scoring != "softmax");
  rule.scale = real(config.number("routed_scaling_factor", usual.routed_scale));
  if (method != "greedy" && !family.fixed.has_no_groups) {
    rule.groups = config.count({"n_group", "num_expert_group"}, usual.groups);
    rule.top_groups = config.count("topk_group", std::min(usual.top_groups, rule.groups));
    rule.group_score = method == "noaux_tc" ? Routing::GroupScore::top2_sum : Routing::GroupScore::max;
  }
  spec.expects_correction_bias = method == "noaux_tc";

  const Json::Key shared_key = {"n_shared_experts", "num_shared_experts"};
  const int64_t shared = int64_t{spec.moe.intermediate_size} * config.count(shared_key, 0, 0);
  if (shared > Json::kMaxCount) config.reject(shared_key, "smaller");
  spec.moe.shared_size = static_cast<int>(shared);
  const int first = config.count("first_k_dense_replace", 0, 0);
  const int step = config.count("moe_layer_freq", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i) spec.layers[i].has_experts = i >= first && i % step == 0;
}

void deepseek_v4_experts(const Json& config, const Family& family, ModelSpec& spec) {
  deepseek_experts(config, family, spec);
  const int hashed = config.count("num_hash_layers", 3, 0);
  for (int i = 0; i < std::ssize(spec.layers); ++i) spec.layers[i].hashed = i < hashed;
}

void kimi_linear_experts(const Json& config, const Family& family, ModelSpec& spec) {
  deepseek_experts(config, family, spec);
  spec.moe.latent_size = config.count("routed_expert_hidden_size", 0);
  if (spec.moe.latent_size > 0 && config.flag("latent_moe_use_norm", false)) {
    spec.moe.latent_norm_eps = real(config.positive("rms_norm_eps", 1e-5));
  }
}

void gpt_oss_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  spec.moe.activation = Activation::gpt_oss(real(config.positive("swiglu_limit", 7)));
  spec.moe.routing.logit_bias = spec.moe.expert_bias = true;
  spec.moe.fused_transposed = spec.moe.fused_interleaved = true;
}

void laguna_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  spec.moe.routing.scoring = Scoring::sigmoid;
  spec.moe.routing.scale = real(config.number("moe_routed_scaling_factor", 1));
  spec.moe.routing.soft_cap = real(config.number("moe_router_logit_softcapping", 0));
  spec.moe.routing.weight_on_input = config.flag("moe_apply_router_weight_on_input", false);
  spec.moe.shared_size = config.count("shared_expert_intermediate_size", 0, 0);
  spec.layers.front().has_experts = false;
}

void llama4_experts(const Json& config, const Family& family, ModelSpec& spec) {
  plain_experts(config, family, spec);
  spec.moe.routing = {.top_k = spec.moe.routing.top_k, .scoring = Scoring::sigmoid, .weight_on_input = true};
  spec.moe.shared_size = spec.moe.intermediate_size;
  spec.moe.fused_transposed = true;
  const std::vector<int64_t> listed = config.integers("moe_layers");
  const int step = config.count("interleave_moe_layer_step", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    spec.layers[i].has_experts =
        config.has("moe_layers") ? std::ranges::count(listed, i) > 0 : (i + 1) % step == 0;
  }
}

void nemotron_experts(const Json& config, const Family& family, ModelSpec& spec) {
  const std::vector<char> pattern = nemotron_pattern(config, spec.layers.size());
  if (std::ranges::count(pattern, 'E') == 0) return;
  deepseek_experts(config, family, spec);
  spec.moe.shared_size = config.count("moe_shared_expert_intermediate_size", 7688);
  spec.moe.latent_size = config.count("moe_latent_size", 0);
  for (size_t i = 0; i < spec.layers.size(); ++i) spec.layers[i].has_experts = pattern[i] == 'E';
}

void granite_hybrid_experts(const Json& config, const Family& family, ModelSpec& spec) {
  if (config.count("num_local_experts", 8, 0) == 0) return;
  plain_experts(config, family, spec);
  spec.moe.shared_size = config.count("shared_intermediate_size", 1024);
}

}  // namespace expertly::readers
