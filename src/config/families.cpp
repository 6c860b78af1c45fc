// Each family is two short functions: what its config says of its MoE blocks, and of the rest.
#include "config/families.h"

#include <algorithm>
#include <cmath>

#include "config/rope.h"
#include "core/check.h"

namespace expertly {
namespace {

using Scoring = Routing::Scoring;
using QkNorm = AttentionSpec::QkNorm;

// ---- MoE blocks

void no_experts(const Json& /*config*/, ModelSpec& /*spec*/) {}

void plain_experts(const Json& config, ModelSpec& spec) {
  spec.moe.num_experts = config.count({"n_routed_experts", "num_experts", "num_local_experts"});
  spec.moe.intermediate_size = config.count({"moe_intermediate_size", "intermediate_size"});
  spec.moe.routing.top_k = config.count({"num_experts_per_tok", "num_experts_per_token"});
  spec.moe.routing.normalize = true;
  for (LayerSpec& layer : spec.layers) layer.has_experts = true;
}

void use_mixtral_names(MoeNames& names) {
  names.block = "block_sparse_moe";
  names.gate = "w1";
  names.up = "w3";
  names.down = "w2";
}

void mixtral_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  use_mixtral_names(spec.names);
}

void phi_experts(const Json& config, ModelSpec& spec) {
  mixtral_experts(config, spec);
  spec.moe.routing = {.top_k = spec.moe.routing.top_k,
                      .scoring = Scoring::sparse_mixer,
                      .jitter = real(config.number("router_jitter_noise", 0.01))};
}

void granite_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  spec.names = {.block = "block_sparse_moe",
                .router = "router.layer",
                .fused_up = "input_linear",
                .fused_down = "output_linear"};
}

void minimax_experts(const Json& config, ModelSpec& spec) {
  mixtral_experts(config, spec);
  spec.moe.routing.scoring = Scoring::sigmoid;
  spec.names.correction_bias = "e_score_correction_bias";
  spec.expects_correction_bias = true;
}

void qwen_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  const bool always = spec.family.starts_with("qwen3_5") || spec.family.starts_with("qwen3_vl");
  spec.moe.routing.normalize = always || config.flag("norm_topk_prob", spec.family == "qwen3_next");
  spec.moe.shared_size = config.count("shared_expert_intermediate_size", 0, 0);
  spec.moe.shared_gate = spec.moe.shared_size > 0;
  spec.names.shared = "shared_expert";
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  const int step = config.count("decoder_sparse_step", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    spec.layers[i].has_experts = (i + 1) % step == 0 && std::ranges::count(dense, i) == 0;
}

// What transformers assumes for absent keys that no tensor's shape would give away.
struct DeepSeekDefaults {
  double scale = 1;
  int groups = 1, top_groups = Json::kMaxCount;
};

DeepSeekDefaults deepseek_defaults(std::string_view family) {
  if (family == "deepseek_v3" || family == "kimi_k2") return {2.5, 8, 4};
  if (family == "glm4_moe") return {1, 1, 1};
  if (family == "glm4_moe_lite") return {1.8, 1, 1};
  return {};
}

// The keys decide. The model type only supplies those that are absent.
void deepseek_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  const bool sigmoid_family = spec.family != "deepseek_v2";
  const std::string usual_method = config.text("topk_method", sigmoid_family ? "noaux_tc" : "greedy");
  const Json::Key scoring_key = {"scoring_func", "moe_router_activation_func"};
  const std::string scoring = config.text(scoring_key, spec.family == "deepseek_v4" ? "sqrtsoftplus"
                                                       : usual_method == "noaux_tc" ? "sigmoid"
                                                                                    : "softmax");
  const std::string method = config.text("topk_method", scoring == "softmax" ? "greedy" : "noaux_tc");
  if (scoring != "softmax" && scoring != "sigmoid" && scoring != "sqrtsoftplus")
    config.reject(scoring_key, "softmax, sigmoid or sqrtsoftplus");
  if (method != "greedy" && method != "group_limited_greedy" && method != "noaux_tc") {
    config.reject("topk_method", "greedy, group_limited_greedy or noaux_tc");
  }

  const DeepSeekDefaults usual = deepseek_defaults(spec.family);
  Routing& rule = spec.moe.routing;
  rule.scoring = scoring == "softmax"   ? Scoring::softmax
                 : scoring == "sigmoid" ? Scoring::sigmoid
                                        : Scoring::sqrt_softplus;
  rule.normalize = config.flag({"norm_topk_prob", "moe_renormalize"}, scoring != "softmax");
  rule.scale = real(config.number("routed_scaling_factor", usual.scale));
  if (method != "greedy" && spec.family != "deepseek_v4") {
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

void deepseek_v4_experts(const Json& config, ModelSpec& spec) {
  deepseek_experts(config, spec);
  use_mixtral_names(spec.names);
  spec.names.block = "ffn";
  spec.names.correction_bias = "gate.bias";
  const int hashed = config.count("num_hash_layers", 3, 0);
  for (int i = 0; i < std::ssize(spec.layers); ++i) spec.layers[i].hashed = i < hashed;
}

void kimi_linear_experts(const Json& config, ModelSpec& spec) {
  deepseek_experts(config, spec);
  use_mixtral_names(spec.names);
  spec.moe.latent_size = config.count("routed_expert_hidden_size", 0);
  if (spec.moe.latent_size > 0 && config.flag("latent_moe_use_norm", false)) {
    spec.moe.latent_norm_eps = real(config.positive("rms_norm_eps", 1e-5));
  }
}

void gpt_oss_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  spec.moe.activation = Activation::gpt_oss(real(config.positive("swiglu_limit", 7)));
  spec.moe.routing.logit_bias = spec.moe.expert_bias = true;
  spec.moe.fused_transposed = spec.moe.fused_interleaved = true;
  spec.names.router = "router";
}

void laguna_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  spec.moe.routing.scoring = Scoring::sigmoid;
  spec.moe.routing.scale = real(config.number("moe_routed_scaling_factor", 1));
  spec.moe.routing.soft_cap = real(config.number("moe_router_logit_softcapping", 0));
  spec.moe.routing.weight_on_input = config.flag("moe_apply_router_weight_on_input", false);
  spec.moe.shared_size = config.count("shared_expert_intermediate_size", 0, 0);
  spec.layers.front().has_experts = false;
}

void llama4_experts(const Json& config, ModelSpec& spec) {
  plain_experts(config, spec);
  spec.moe.routing = {.top_k = spec.moe.routing.top_k, .scoring = Scoring::sigmoid, .weight_on_input = true};
  spec.moe.shared_size = spec.moe.intermediate_size;
  spec.moe.fused_transposed = true;
  spec.names = {.block = "feed_forward", .router = "router", .shared = "shared_expert"};
  const std::vector<int64_t> listed = config.integers("moe_layers");
  const int step = config.count("interleave_moe_layer_step", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    spec.layers[i].has_experts =
        config.has("moe_layers") ? std::ranges::count(listed, i) > 0 : (i + 1) % step == 0;
  }
}

// ---- Attention, and what else sets a decoder apart

void grouped_attention(const Json& config, ModelSpec& spec, double default_theta,
                       double default_rotary_share = 1) {
  AttentionSpec& attention = spec.attention;
  attention.heads = config.count("num_attention_heads");
  attention.kv_heads = config.count("num_key_value_heads", attention.heads);
  if (attention.heads % attention.kv_heads != 0)
    config.reject("num_key_value_heads", "a divisor of num_attention_heads");
  attention.head_width = config.count("head_dim", spec.hidden_size / attention.heads);
  attention.scale = real(std::pow(attention.head_width, -0.5));
  attention.qkv_bias = attention.output_bias = config.flag("attention_bias", false);
  const double share = rope_parameters(config).positive(
      "partial_rotary_factor", config.positive("partial_rotary_factor", default_rotary_share));
  const int rotary =
      config.count("rotary_dim", static_cast<int>(attention.head_width * std::min(share, 1.0)));
  EX_CHECK(rotary > 0 && rotary % 2 == 0 && rotary <= attention.head_width,
           "{}: {} of a head's {} elements cannot rotate", config.origin(), rotary, attention.head_width);
  attention.rope = read_rope(config, rotary, default_theta);
}

// Sets the window of the layers that `layer_types` names or, without that list, that `slides` accepts.
template <class Slides>
void read_windows(const Json& config, ModelSpec& spec, int default_window, const Slides& slides) {
  const int window = config.count("sliding_window", default_window, 0);
  for (int i = 0; i < std::ssize(spec.layers); ++i) spec.layers[i].window = slides(i) ? window : 0;
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& layer, const std::string& kind) {
    if (kind != "sliding_attention" && kind != "full_attention")
      config.reject("layer_types", "full_attention or sliding_attention");
    layer.window = kind == "sliding_attention" ? window : 0;
  });
}

void llama_decoder(const Json& config, ModelSpec& spec) { grouped_attention(config, spec, 1e4); }

void mixtral_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 1e6);
  read_windows(config, spec, 0, [](int) { return true; });
}

void granite_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 1e4);
  spec.attention.scale = real(config.number("attention_multiplier", 1));
  spec.embedding_scale = real(config.number("embedding_multiplier", 1));
  spec.branch_scale = real(config.number("residual_multiplier", 1));
  spec.logit_scale = real(1 / config.positive("logits_scaling", 1));
}

void olmoe_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 1e4);
  spec.attention.qk_norm = QkNorm::all_heads;
  spec.attention.clip = real(config.positive("clip_qkv", INFINITY));
}

void qwen2_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 1e4);
  spec.attention.qkv_bias = config.flag("qkv_bias", true);
  spec.attention.output_bias = false;
  const int end = config.count("max_window_layers", 28, 0);
  if (config.flag("use_sliding_window", false))
    read_windows(config, spec, 4096, [&](int i) { return i % 2 == 0 && i < end; });
}

void qwen3_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 1e4);
  spec.attention.qk_norm = QkNorm::each_head;
  if (config.flag("use_sliding_window", false)) read_windows(config, spec, 4096, [](int) { return true; });
}

void gpt_oss_decoder(const Json& config, ModelSpec& spec) {
  // Without these, transformers assumes a YaRN of its own, so plain RoPE would be a silent mismatch.
  if (rope_parameters(config).keys().empty()) config.reject("rope_scaling", "given for this family");
  grouped_attention(config, spec, 150000);
  spec.attention.qkv_bias = spec.attention.output_bias = config.flag("attention_bias", true);
  spec.attention.sinks = true;
  read_windows(config, spec, 128, [](int i) { return i % 2 == 0; });
}

void glm_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 1e4, 0.5);
  spec.attention.output_bias = false;
  if (config.flag("use_qk_norm", false)) spec.attention.qk_norm = QkNorm::each_head;
}

void minimax_decoder(const Json& config, ModelSpec& spec) {
  grouped_attention(config, spec, 5e6);
  spec.attention.qk_norm = QkNorm::all_heads;
}

void latent_decoder(const Json& config, ModelSpec& spec) {
  const AttentionSpec::Latent latent{config.count("q_lora_rank", 0, 0), config.count("kv_lora_rank"),
                                     config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim"),
                                     config.count("v_head_dim")};
  if (latent.rope_width % 2 != 0) config.reject("qk_rope_head_dim", "even");
  AttentionSpec& attention = spec.attention;
  attention.latent = latent;
  attention.heads = config.count("num_attention_heads");
  attention.kv_heads = 1;
  attention.head_width = latent.nope_width + latent.rope_width;
  attention.scale = real(std::pow(attention.head_width, -0.5) * yarn_softmax_gain(config));
  attention.qkv_bias = attention.output_bias = config.flag("attention_bias", false);
  attention.rope = read_rope(config, latent.rope_width, 1e4);
  attention.rope.interleaved = config.flag("rope_interleave", true);
}

constexpr Family kFamilies[] = {
    {"deepseek_v2", deepseek_experts, latent_decoder},
    {"deepseek_v3", deepseek_experts, latent_decoder},
    {"kimi_k2", deepseek_experts, latent_decoder},
    {"glm4_moe", deepseek_experts, glm_decoder, 1e-5},
    {"glm4_moe_lite", deepseek_experts, latent_decoder, 1e-5},
    {"gpt_oss", gpt_oss_experts, gpt_oss_decoder, 1e-5},
    {"granitemoe", granite_experts, granite_decoder},
    {"llama", no_experts, llama_decoder},
    {"minimax_m2", minimax_experts, minimax_decoder},
    {"mixtral", mixtral_experts, mixtral_decoder, 1e-5},
    {"olmoe", qwen_experts, olmoe_decoder, 1e-5},
    {"qwen2_moe", qwen_experts, qwen2_decoder},
    {"qwen3_moe", qwen_experts, qwen3_decoder},
    {"deepseek_v4", deepseek_v4_experts},
    {"kimi_linear", kimi_linear_experts},
    {"laguna", laguna_experts},
    {"llama4_text", llama4_experts},
    {"phimoe", phi_experts},
    {"qwen3_5_moe_text", qwen_experts},
    {"qwen3_next", qwen_experts},
    {"qwen3_vl_moe_text", qwen_experts},
};

}  // namespace

const Family& find_family(const Json& config, Scope scope) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> offered;
  for (const Family& family : kFamilies) {
    const bool runs = family.decoder || scope == Scope::moe_blocks;
    if (runs) offered.push_back(family.model_type);
    if (family.model_type != type) continue;
    EX_CHECK(runs, "{}: the engine cannot run the attention of family '{}'; load_moe reads its MoE blocks",
             config.origin(), type);
    return family;
  }
  fail("{}: unknown model family '{}'; these are supported: {}", config.origin(), type,
       fmt::join(offered, ", "));
}

}  // namespace expertly
