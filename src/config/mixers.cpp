// What each kind of config says of its mixers, and of whatever else sets its decoder apart.
#include <cmath>

#include "config/readers.h"
#include "config/rope.h"
#include "core/check.h"

namespace expertly::readers {
namespace {

using QkNorm = GqaSpec::QkNorm;

// These are worked out from several keys, each of which may be in range.
void check_heads(const Json& config, int heads, int64_t widest, float scale, const RopeSpec& rope) {
  if (heads * widest > Json::kMaxCount) config.reject("num_attention_heads", "smaller");
  EX_CHECK(std::isfinite(scale) && std::isfinite(rope.amplitude),
           "{}: the RoPE scaling's mscale keys give attention a scale that is not finite", config.origin());
}

void use_everywhere(ModelSpec& spec, const MixerSpec& mixer) {
  for (LayerSpec& layer : spec.layers) layer.mixer = mixer;
}

// Sets the window of the layers that `layer_types` names or, without that list, that `slides` accepts.
template <class Slides>
void read_windows(const Json& config, ModelSpec& spec, int default_window, const Slides& slides) {
  const int window = config.count("sliding_window", default_window, 0);
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    std::get<GqaSpec>(spec.layers[i].mixer).window = slides(i) ? window : 0;
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& layer, const std::string& kind) {
    if (kind != "sliding_attention" && kind != "full_attention")
      config.reject("layer_types", "full_attention or sliding_attention");
    std::get<GqaSpec>(layer.mixer).window = kind == "sliding_attention" ? window : 0;
  });
}

}  // namespace

GqaSpec read_unrotated_gqa(const Json& config, const Family& family, const ModelSpec& spec) {
  GqaSpec gqa{.heads = config.count("num_attention_heads")};
  gqa.kv_heads = config.count("num_key_value_heads", gqa.heads);
  if (gqa.heads % gqa.kv_heads != 0) config.reject("num_key_value_heads", "a divisor of num_attention_heads");
  gqa.head_width = config.count("head_dim", spec.hidden_size / gqa.heads);
  if (gqa.head_width == 0) config.reject("num_attention_heads", "at most hidden_size");
  gqa.eps = norm_eps(config, family);
  gqa.scale = real(std::pow(gqa.head_width, -0.5));
  gqa.qkv_bias = gqa.output_bias = config.flag("attention_bias", false);
  check_heads(config, gqa.heads, gqa.head_width, gqa.scale, gqa.rope);
  return gqa;
}

void rotate(GqaSpec& gqa, const Json& config, const Json& rope, double theta, double share) {
  const int rotary = config.count("rotary_dim", static_cast<int>(gqa.head_width * std::min(share, 1.0)));
  EX_CHECK(rotary > 0 && rotary % 2 == 0 && rotary <= gqa.head_width,
           "{}: {} of a head's {} elements cannot rotate", config.origin(), rotary, gqa.head_width);
  gqa.rope = read_rope(config, rope, rotary, theta);
  check_heads(config, gqa.heads, gqa.head_width, gqa.scale, gqa.rope);
}

GqaSpec read_gqa(const Json& config, const Family& family, const ModelSpec& spec) {
  GqaSpec gqa = read_unrotated_gqa(config, family, spec);
  const Json rope = rope_parameters(config);
  rotate(gqa, config, rope, rope_theta(config, family.defaults.rope_theta),
         rope.positive("partial_rotary_factor",
                       config.positive("partial_rotary_factor", family.defaults.rotary_share)));
  return gqa;
}

void llama_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  use_everywhere(spec, read_gqa(config, family, spec));
}

void mixtral_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  llama_mixers(config, family, spec);
  read_windows(config, spec, 0, [](int) { return true; });
}

void granite_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.scale = real(config.number("attention_multiplier", 1));
  use_everywhere(spec, gqa);
  spec.embedding_scale = real(config.number("embedding_multiplier", 1));
  spec.logit_scale = real(1 / config.positive("logits_scaling", 1));
  if (!std::isfinite(spec.logit_scale)) config.reject("logits_scaling", "larger");
  for (LayerSpec& layer : spec.layers)
    std::get<PreNormSpec>(layer.residual).scale = real(config.number("residual_multiplier", 1));
}

void olmoe_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.qk_norm = QkNorm::all_heads;
  gqa.clip = real(config.positive("clip_qkv", INFINITY));
  use_everywhere(spec, gqa);
}

void qwen2_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.qkv_bias = config.flag("qkv_bias", true);
  gqa.output_bias = false;
  use_everywhere(spec, gqa);
  const int end = config.count("max_window_layers", 28, 0);
  if (config.flag("use_sliding_window", false))
    read_windows(config, spec, 4096, [&](int i) { return i % 2 == 0 && i < end; });
}

void qwen3_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.qk_norm = QkNorm::each_head;
  use_everywhere(spec, gqa);
  if (config.flag("use_sliding_window", false)) read_windows(config, spec, 4096, [](int) { return true; });
}

void qwen3_dense_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  qwen3_mixers(config, family, spec);
  const int first = config.count("max_window_layers", 28, 0);
  if (config.flag("use_sliding_window", false))
    read_windows(config, spec, 4096, [&](int i) { return i >= first; });
}

void gpt_oss_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  // Without these, transformers assumes a YaRN of its own, so plain RoPE would be a silent mismatch.
  if (rope_parameters(config).keys().empty()) config.reject("rope_scaling", "given for this family");
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.qkv_bias = gqa.output_bias = config.flag("attention_bias", true);
  gqa.sinks = true;
  use_everywhere(spec, gqa);
  read_windows(config, spec, 128, [](int i) { return i % 2 == 0; });
}

void glm_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.output_bias = false;
  if (config.flag("use_qk_norm", false)) gqa.qk_norm = QkNorm::each_head;
  use_everywhere(spec, gqa);
  spec.mtp_kind = MtpKind::deepseek;
}

void minimax_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec gqa = read_gqa(config, family, spec);
  gqa.qk_norm = QkNorm::all_heads;
  use_everywhere(spec, gqa);
}

MlaSpec read_mla(const Json& config, const Family& family, int least_rotary) {
  MlaSpec mla{.heads = config.count("num_attention_heads"),
              .query_latent = config.count("q_lora_rank", 0, 0),
              .kv_latent = config.count("kv_lora_rank"),
              .nope_width = config.count("qk_nope_head_dim"),
              .rope_width = config.count("qk_rope_head_dim", std::nullopt, least_rotary),
              .value_width = config.count("v_head_dim"),
              .bias = config.flag("attention_bias", false)};
  if (mla.rope_width % 2 != 0) config.reject("qk_rope_head_dim", "even");
  mla.scale = real(std::pow(mla.key_width(), -0.5) * yarn_softmax_gain(config));
  mla.rope = read_rope(config, rope_parameters(config), mla.rope_width,
                       rope_theta(config, family.defaults.rope_theta));
  mla.rope.interleaved = config.flag("rope_interleave", true);
  check_heads(config, mla.heads, mla.key_width() + mla.kv_latent + mla.value_width, mla.scale, mla.rope);
  return mla;
}

void deepseek_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  use_everywhere(spec, read_mla(config, family));
  spec.mtp_kind = MtpKind::deepseek;
}

}  // namespace expertly::readers
