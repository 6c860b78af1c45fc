// The configs of families whose layers have mixers of several kinds.
#include <cmath>

#include "config/readers.h"
#include "config/rope.h"
#include "core/check.h"

namespace expertly::readers {
namespace {

constexpr int kMaxTaps = 4;
constexpr int kMaxSavedResiduals = 15;

int read_taps(const Json& config, const Json::Key& key) {
  const int taps = config.count(key, kMaxTaps);
  if (taps > kMaxTaps) config.reject(key, fmt::format("at most {}", kMaxTaps));
  return taps;
}

// Most families apply their MLP's activation after the convolution too, and the kernels have only SiLU there.
void require_silu(const Json& config, const char* key) {
  if (const std::string name = config.text(key, "silu"); name != "silu" && name != "swish")
    config.reject(key, "silu in a model with recurrent layers");
}

// Each of these is in range, and the sizes of matrices are their products.
void check_channels(const Json& config, const Json::Key& key, int heads, int width) {
  if (int64_t{heads} * width > Json::kMaxCount / 8) config.reject(key, "smaller");
}

bool is_attention(const Json& config, const char* key, const std::string& kind) {
  if (kind == "full_attention" || kind == "attention") return true;
  if (kind != "linear_attention" && kind != "mamba") config.reject(key, "full_attention or linear_attention");
  return false;
}

// `layer_types` overrides the mixers that the layers have.
void read_layer_types(const Json& config, ModelSpec& spec, const MixerSpec& attention,
                      const MixerSpec& recurrent) {
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& layer, const std::string& kind) {
    layer.mixer = is_attention(config, "layer_types", kind) ? attention : recurrent;
  });
}

GqaSpec read_gated_attention(const Json& config, const Family& family, const ModelSpec& spec) {
  GqaSpec attention = read_gqa(config, family, spec);
  attention.qk_norm = GqaSpec::QkNorm::each_head;
  attention.zero_centred = true;
  attention.gate = GqaSpec::Gate::beside_query;
  return attention;
}

DeltaNetSpec read_delta_net(const Json& config, const Family& family) {
  require_silu(config, "hidden_act");
  const DeltaNetSpec delta{.key_heads = config.count("linear_num_key_heads", 16),
                           .heads = config.count("linear_num_value_heads", 32),
                           .key_width = config.count("linear_key_head_dim", 128),
                           .value_width = config.count("linear_value_head_dim", 128),
                           .taps = read_taps(config, "linear_conv_kernel_dim"),
                           .eps = norm_eps(config, family)};
  if (delta.heads % delta.key_heads != 0)
    config.reject("linear_num_key_heads", "a divisor of linear_num_value_heads");
  check_channels(config, "linear_num_value_heads", delta.heads, std::max(delta.key_width, delta.value_width));
  return delta;
}

void alternate(const Json& config, ModelSpec& spec, const MixerSpec& attention, const MixerSpec& recurrent) {
  const int interval = config.count("full_attention_interval", 4);
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    spec.layers[i].mixer = (i + 1) % interval == 0 ? attention : recurrent;
}

void qwen_hybrid(const Json& config, const Family& family, ModelSpec& spec, bool interleaved) {
  require_silu(config, "output_gate_type");
  const GqaSpec attention = read_gated_attention(config, family, spec);
  DeltaNetSpec delta = read_delta_net(config, family);
  delta.interleaved = interleaved;
  for (LayerSpec& layer : spec.layers) std::get<PreNormSpec>(layer.residual).zero_centred = true;
  alternate(config, spec, attention, delta);
  read_layer_types(config, spec, attention, delta);
  spec.mtp_kind = MtpKind::qwen;
}

IndexerSpec read_block_indexer(const Json& config, const ModelSpec& spec, const GqaSpec& attention) {
  if (config.count("indexer_kv_heads", 1) != 1) config.reject("indexer_kv_heads", "1");
  const int block = config.count("indexer_compress_ratio", 4), tokens = config.count("indexer_budget", 2048);
  if (tokens % block != 0) config.reject("indexer_budget", "a multiple of indexer_compress_ratio");
  IndexerSpec indexer{.kind = IndexerSpec::Kind::qwen,
                      .heads = config.count("indexer_n_heads", 4),
                      .width = config.count("indexer_head_dim", 256),
                      .block = block,
                      .budget = tokens / block,
                      .eps = attention.eps,
                      .rope = attention.rope};
  check_indexer(config, "indexer_budget", spec, indexer);
  return indexer;
}

void finish_mamba(const Json& config, const Json::Key& heads_key, MambaSpec& mamba) {
  if (mamba.heads % mamba.groups != 0) config.reject(heads_key, "a multiple of the number of groups");
  check_channels(config, heads_key, mamba.heads, std::max(mamba.head_width, mamba.state_size));
  const Json::Key limit_key = {"time_step_limit", "mamba_dt_limit"};
  const std::vector<double> limits = config.numbers(limit_key);
  if (limits.empty()) return;
  if (limits.size() != 2 || !std::isfinite(limits[0]) || !(limits[0] <= limits[1]))
    config.reject(limit_key, "a least and a greatest step");
  mamba.min_time_step = real(limits[0]);
  mamba.max_time_step = real(limits[1]);
}

}  // namespace

void qwen3_5_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  qwen_hybrid(config, family, spec, false);
}

void qwen3_next_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  qwen_hybrid(config, family, spec, true);
}

// Its attention layers have several names, and all are sparse.
void qwen4_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  GqaSpec attention = read_gated_attention(config, family, spec);
  attention.indexer = read_block_indexer(config, spec, attention);
  DeltaNetSpec delta = read_delta_net(config, family);
  delta.sigmoid_gate = config.text("output_gate_type", "") == "sigmoid";
  if (!delta.sigmoid_gate && config.text("output_gate_type", "silu") != "silu")
    config.reject("output_gate_type", "sigmoid or silu");
  alternate(config, spec, attention, delta);
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& layer, const std::string& kind) {
    const bool attends = kind == "indexed_attention" || kind == "qwen_sparse_attention" ||
                         is_attention(config, "layer_types", kind);
    layer.mixer = attends ? MixerSpec(attention) : delta;
  });
  read_gated_residual(config, family, spec);
  spec.mtp_kind = MtpKind::qwen4;
}

KdaSpec read_kda(const Json& config, const Family& family, int usual_heads) {
  if (config.text("hidden_act", "") != "situ") require_silu(config, "hidden_act");  // K3 convolves with SiLU
  const Json linear = config.object("linear_attn_config");
  const KdaSpec kda{.heads = linear.count("num_heads", config.count("linear_num_heads", usual_heads)),
                    .width = linear.count("head_dim", config.count("linear_head_dim", 128)),
                    .taps = linear.has("short_conv_kernel_size")
                                ? read_taps(linear, "short_conv_kernel_size")
                                : read_taps(config, "linear_conv_kernel_dim"),
                    .full_rank_gate = linear.flag("use_full_rank_gate", false),
                    .lower_bound = real(linear.number("gate_lower_bound", 0)),
                    .eps = norm_eps(config, family)};
  if (linear.has("gate_lower_bound") && !(kda.lower_bound < 0)) linear.reject("gate_lower_bound", "negative");
  check_channels(config, "linear_attn_config", kda.heads, kda.width);
  return kda;
}

// Kimi K3 is this family with more keys.
void kimi_linear_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  if (config.has("dsa_config")) config.reject("dsa_config", "absent: this family runs no sparse attention");
  MlaSpec attention = read_mla(config, family);
  if (config.flag("mla_use_nope", true)) attention.rope = {};
  attention.gated = config.flag("mla_use_output_gate", false);

  const Json linear = config.object("linear_attn_config");
  const KdaSpec kda = read_kda(config, family, 32);
  const std::vector<int64_t> full = linear.integers("full_attn_layers");  // counted from 1
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    const bool attends =
        linear.has("full_attn_layers") ? std::ranges::count(full, i + 1) > 0 : i > 0 && i % 4 == 0;
    spec.layers[i].mixer = attends ? MixerSpec(attention) : kda;
  }
  read_layer_types(config, spec, attention, kda);

  const int block = config.count("attn_res_block_size", 0, 0);
  if (block == 0) return;
  if (std::ssize(spec.layers) > int64_t{block} * kMaxSavedResiduals)
    config.reject("attn_res_block_size", "larger");
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    spec.layers[i].residual =
        AttentionResidualSpec{.eps = norm_eps(config, family), .starts_block = i % block == 0};
}

void laguna_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  if (config.flag("use_bidirectional_attention", false))
    config.reject("use_bidirectional_attention", "false");
  const auto attention_of = [&](const char* kind, double theta, double share) {
    const Json rope = rope_parameters(config, kind);
    GqaSpec gqa = read_unrotated_gqa(config, family, spec);
    gqa.qk_norm = GqaSpec::QkNorm::each_head;
    const bool by_head =
        config.is_text("gating") ? config.text("gating") == "per-head" : config.flag("gating", true);
    gqa.gate = by_head ? GqaSpec::Gate::softplus_by_head : GqaSpec::Gate::softplus;
    rotate(gqa, config, rope, rope.positive("rope_theta", theta),
           rope.positive("partial_rotary_factor", rope.keys().empty() ? share : 1));
    return gqa;
  };
  const GqaSpec full = attention_of("full_attention", 5e5, 0.5);
  GqaSpec sliding = attention_of("sliding_attention", 1e4, 1);
  sliding.window = config.count("sliding_window", 512);
  for (LayerSpec& layer : spec.layers) layer.mixer = full;
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& layer, const std::string& kind) {
    if (kind != "sliding_attention" && kind != "full_attention")
      config.reject("layer_types", "full_attention or sliding_attention");
    if (kind == "sliding_attention") layer.mixer = sliding;
  });

  const char* key = "num_attention_heads_per_layer";
  const std::vector<int64_t> heads = config.integers(key);
  if (!heads.empty() && heads.size() < spec.layers.size())
    config.reject(key, "as long as the model has layers");
  for (size_t i = 0; i < std::min(heads.size(), spec.layers.size()); ++i) {
    if (heads[i] < 1 || heads[i] > Json::kMaxCount / full.head_width || heads[i] % full.kv_heads != 0)
      config.reject(key, "multiples of num_key_value_heads");
    std::get<GqaSpec>(spec.layers[i].mixer).heads = static_cast<int>(heads[i]);
  }
}

std::vector<char> nemotron_pattern(const Json& config, size_t layers) {
  const bool listed = config.has("layers_block_type");
  const char* key = listed ? "layers_block_type" : "hybrid_override_pattern";
  std::vector<char> pattern;
  if (listed) {
    for (const std::string& kind : config.texts(key))
      pattern.push_back(kind == "moe"                     ? 'E'
                        : kind == "mlp"                   ? '-'
                        : is_attention(config, key, kind) ? '*'
                                                          : 'M');
  } else {
    std::ranges::copy(config.text(key), std::back_inserter(pattern));
  }
  const auto is_known = [](char kind) {
    return std::string_view("ME*-").find(kind) != std::string_view::npos;
  };
  if (pattern.size() < layers || !std::ranges::all_of(pattern, is_known))
    config.reject(key, "one of M, E, * and - for each layer");
  return pattern;
}

// A layer is one block. Attention does not rotate, although configs have a rope_theta.
void nemotron_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  require_silu(config, "mamba_hidden_act");
  GqaSpec attention = read_unrotated_gqa(config, family, spec);
  attention.qkv_bias = attention.output_bias = false;
  MambaSpec mamba{.heads = config.count("mamba_num_heads", 128),
                  .head_width = config.count("mamba_head_dim", 64),
                  .groups = config.count({"mamba_n_groups", "n_groups"}, 8),
                  .state_size = config.count("ssm_state_size", 128),
                  .taps = read_taps(config, {"mamba_d_conv", "conv_kernel"}),
                  .bias = config.flag("use_bias", false),
                  .convolution_bias = config.flag({"mamba_conv_bias", "use_conv_bias"}, true),
                  .eps = norm_eps(config, family)};
  finish_mamba(config, "mamba_num_heads", mamba);
  spec.layer_names = {
      .mixer_norm = "norm", .ffn_norm = "norm", .attention = "mixer", .mamba = "mixer", .mlp = "mixer"};
  spec.mtp_kind = MtpKind::nemotron;
  const std::vector<char> pattern = nemotron_pattern(config, spec.layers.size());
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.has_mixer = pattern[i] == 'M' || pattern[i] == '*';
    layer.has_ffn = !layer.has_mixer;
    layer.mixer = pattern[i] == 'M' ? MixerSpec(mamba) : attention;
  }
}

void granite_hybrid_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  require_silu(config, "hidden_act");
  granite_mixers(config, family, spec);
  GqaSpec attention = std::get<GqaSpec>(spec.layers.front().mixer);
  if (config.text("position_embedding_type", "") != "rope") attention.rope = {};
  const int heads = config.count("mamba_n_heads", 128);
  const int64_t channels = int64_t{config.count("mamba_expand", 2)} * spec.hidden_size;
  if (channels > Json::kMaxCount || channels % heads != 0)
    config.reject("mamba_n_heads", "a divisor of mamba_expand * hidden_size");
  MambaSpec mamba{.heads = heads,
                  .head_width = static_cast<int>(channels / heads),
                  .groups = config.count("mamba_n_groups", 1),
                  .state_size = config.count("mamba_d_state", 256),
                  .taps = read_taps(config, "mamba_d_conv"),
                  .bias = config.flag("mamba_proj_bias", false),
                  .convolution_bias = config.flag("mamba_conv_bias", true),
                  .eps = norm_eps(config, family)};
  finish_mamba(config, "mamba_n_heads", mamba);
  // Without experts, the shared MLP is the whole feed-forward block.
  spec.layer_names.mlp = spec.names.block + "." + spec.names.shared;
  for (LayerSpec& layer : spec.layers) {
    layer.mixer = mamba;
    layer.dense_size = config.count("shared_intermediate_size", 1024);
  }
  read_layer_types(config, spec, attention, mamba);
}

}  // namespace expertly::readers
