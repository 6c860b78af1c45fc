#include "config/families.h"

#include "config/readers.h"
#include "core/check.h"

namespace expertly {
namespace {

std::vector<Family> list_families() {
  using namespace readers;  // NOLINT(google-build-using-namespace)
  const MoeNames mixtral{.block = "block_sparse_moe", .gate = "w1", .up = "w3", .down = "w2"};
  const MoeNames minimax{.block = "block_sparse_moe",
                         .gate = "w1",
                         .up = "w3",
                         .down = "w2",
                         .correction_bias = "e_score_correction_bias"};
  const MoeNames deepseek_v4{
      .block = "ffn", .gate = "w1", .up = "w3", .down = "w2", .correction_bias = "gate.bias"};
  const MoeNames granite{.block = "block_sparse_moe",
                         .router = "router.layer",
                         .fused_up = "input_linear",
                         .fused_down = "output_linear",
                         .fused_mlps = true};
  const MoeNames llama4{.block = "feed_forward", .router = "router", .shared = "shared_expert"};
  const MoeNames qwen{.shared = "shared_expert"};
  const MoeNames laguna{.shared = "shared_expert", .correction_bias = "experts.e_score_correction_bias"};
  const MoeNames nemotron{.block = "mixer", .latent_down = "fc1_latent_proj", .latent_up = "fc2_latent_proj"};
  const Family::Fixed always{.normalizes_top_k = true}, ungrouped{.has_no_groups = true};
  const Family::Fixed vl{.normalizes_top_k = true, .transposed_by_transformers_4 = true};
  const Family::Defaults v3{.routed_scale = 2.5, .groups = 8, .top_groups = 4};
  const Family::Defaults glm5{.eps = 1e-5, .routed_scale = 2.5, .top_groups = 1};
  const Family::Defaults v4{.scoring = "sqrtsoftplus", .routed_scale = 1.5};
  const Family::Defaults kimi{.eps = 1e-5, .routed_scale = 2.446};
  const Family::Defaults qwen4{.norm_topk_prob = true};
  const Family::Defaults gemma{.activation = "gelu_pytorch_tanh", .tied = true};

  return {
      {"deepseek_v2", deepseek_experts, deepseek_mixers, {}, {.topk_method = "greedy"}},
      {"deepseek_v3", deepseek_experts, deepseek_mixers, {}, v3, {}, "kimi_k25"},
      {"deepseek_v32", deepseek_experts, deepseek_v32_mixers, {}, v3},
      {"glm_moe_dsa", deepseek_experts, glm_dsa_mixers, {}, glm5},
      {"kimi_k2", deepseek_experts, deepseek_mixers, {}, v3},
      {"glm4_moe", deepseek_experts, glm_mixers, {}, {.eps = 1e-5, .rotary_share = 0.5, .top_groups = 1}},
      {"glm4_moe_lite",
       deepseek_experts,
       deepseek_mixers,
       {},
       {.eps = 1e-5, .routed_scale = 1.8, .top_groups = 1}},
      {"gpt_oss", gpt_oss_experts, gpt_oss_mixers, {.router = "router"}, {.eps = 1e-5, .rope_theta = 150000}},
      {"granitemoe", plain_experts, granite_mixers, granite},
      {"llama", nullptr, llama_mixers, {}, {}, {}, "llava"},
      {"minimax_m2", minimax_experts, minimax_mixers, minimax, {.rope_theta = 5e6}},
      {"mixtral", plain_experts, mixtral_mixers, mixtral, {.eps = 1e-5, .rope_theta = 1e6}},
      {"olmoe", qwen_experts, olmoe_mixers, qwen, {.eps = 1e-5}},
      {"qwen2_moe", qwen_experts, qwen2_mixers, qwen},
      {"qwen3_moe", qwen_experts, qwen3_mixers, qwen},
      {"gemma4_text", gemma4_experts, gemma4_mixers, {.router = "router.proj"}, gemma, {}, "gemma4"},
      {"granitemoehybrid", granite_hybrid_experts, granite_hybrid_mixers, granite},
      {"kimi_linear", kimi_linear_experts, kimi_linear_mixers, mixtral, kimi, {}, "kimi_k3"},
      {"laguna", laguna_experts, laguna_mixers, laguna},
      {"nemotron_h", nemotron_experts, nemotron_mixers, nemotron, {.eps = 1e-5, .activation = "relu2"}},
      {"qwen3", nullptr, qwen3_dense_mixers},
      {"qwen3_5_text", nullptr, qwen3_5_mixers, {}, {.rotary_share = 0.25}, {}, "qwen3_5"},
      {"qwen3_5_moe_text", qwen_experts, qwen3_5_mixers, qwen, {.rotary_share = 0.25}, always, "qwen3_5_moe"},
      {"qwen3_next", qwen_experts, qwen3_next_mixers, qwen, {.rotary_share = 0.25, .norm_topk_prob = true}},
      {"qwen3_vl_moe_text", qwen_experts, qwen3_mixers, qwen, {.rope_theta = 5e5}, vl, "qwen3_vl_moe"},
      {"qwen4_exp_text", qwen_experts, qwen4_mixers, qwen, qwen4, {}, "qwen4_exp"},
      {"qwen4_moe_text", qwen_experts, qwen4_mixers, qwen, qwen4, {}, "qwen4_moe"},
      {"deepseek_v4", deepseek_v4_experts, deepseek_v4_mixers, deepseek_v4, v4, ungrouped},
      {"glm5_next_text", deepseek_experts, glm5_next_mixers, {}, glm5, {}, "glm5_next"},
      {"llama4_text", llama4_experts, nullptr, llama4, {}, {}, "llama4"},
      {"phimoe", phi_experts, nullptr, mixtral},
  };
}

}  // namespace

const Family& find_family(const Json& outer, const Json& config, Scope scope) {
  static const std::vector<Family> families = list_families();
  const bool named = config.has("model_type");
  const std::string type = (named ? config : outer).text("model_type");
  std::vector<std::string_view> offered;
  for (const Family& family : families) {
    const bool runs = family.mixers || scope == Scope::moe_blocks;
    if (runs) offered.push_back(family.model_type);
    if (family.model_type != type && (named || type.empty() || family.outer_type != type)) continue;
    EX_CHECK(runs, "{}: the engine cannot run the attention of family '{}'; load_moe reads its MoE blocks",
             config.origin(), family.model_type);
    return family;
  }
  fail("{}: unknown model family '{}'; these are supported: {}", config.origin(), type,
       fmt::join(offered, ", "));
}

}  // namespace expertly
