// The configs of families whose attention sees only some of the tokens.
#include <bit>
#include <cmath>
#include <utility>

#include "checkpoint/names.h"
#include "config/readers.h"
#include "config/rope.h"
#include "core/check.h"
#include "core/common.h"

namespace expertly::readers {
namespace {

constexpr int kMaxBlock = 1024;
constexpr int kMaxWidth = 1 << 16;  // so that a block's table of position biases has a size

void check_block(const Json& config, const Json::Key& key, int block) {
  if (block > kMaxBlock || !std::has_single_bit(static_cast<unsigned>(block)))
    config.reject(key, fmt::format("such that blocks of tokens are powers of two, up to {}", kMaxBlock));
}

IndexerSpec read_indexer(const Json& config, int usual_heads, int usual_budget) {
  return {.heads = config.count("index_n_heads", usual_heads),
          .width = config.count("index_head_dim", 128),
          .budget = config.count("index_topk", usual_budget),
          .eps = 1e-6F};
}

MlaSpec read_sparse_mla(const Json& config, const Family& family, int usual_heads) {
  MlaSpec mla = read_mla(config, family, 0);
  if (mla.query_latent == 0) config.reject("q_lora_rank", "given, as the indexer reads that latent");
  mla.indexer = read_indexer(config, usual_heads, 2048);
  mla.indexer->rope = mla.rope;
  return mla;
}

// Whether each layer reuses the last choice, and so has no indexer of its own.
std::vector<bool> read_sharing(const Json& config, size_t layers) {
  const Json::Key key = {"indexer_types", "index_topk_pattern"};
  std::vector<std::string> kinds = config.texts(key);
  if (config.is_text(key)) {
    kinds.clear();
    for (const char letter : config.text(key)) kinds.emplace_back(1, letter);
  }
  if (config.has(key) && kinds.size() < layers) config.reject(key, "as long as the model has layers");
  const int period = max(config.count("index_topk_freq", 1, 0), 1);
  const int offset = config.count("index_skip_topk_offset", 2, 0);
  std::vector<bool> shared;
  for (int i = 0; std::cmp_less(i, layers); ++i) {
    shared.push_back(kinds.empty() ? max(i - offset + 1, 0) % period != 0
                                   : kinds[i] == "shared" || kinds[i] == "S");
    if (!kinds.empty() && !shared.back() && kinds[i] != "full" && kinds[i] != "F")
      config.reject(key, "full or shared for each layer");
  }
  return shared;
}

void share_indexers(const Json& config, ModelSpec& spec) {
  const std::vector<bool> shared = read_sharing(config, spec.layers.size());
  bool has_choice = false;
  for (size_t i = 0; i < shared.size(); ++i) {
    auto* mla = std::get_if<MlaSpec>(&spec.layers[i].mixer);
    if (mla && shared[i]) {
      EX_CHECK(has_choice, "{}: layer {} shares an indexer, and the layer before it has none",
               config.origin(), i);
      mla->indexer->shared = true;
      spec.shared_budget = mla->indexer->budget;
    }
    has_choice = mla != nullptr;
  }
}

void use_sparse_mla(const Json& config, const Family& family, ModelSpec& spec, int usual_heads,
                    bool interleaved) {
  MlaSpec mla = read_sparse_mla(config, family, usual_heads);
  mla.indexer->rope.interleaved = config.flag("indexer_rope_interleave", interleaved);
  check_indexer(config, "index_topk", spec, *mla.indexer);
  for (LayerSpec& layer : spec.layers) layer.mixer = mla;
  share_indexers(config, spec);
  spec.mtp_kind = MtpKind::deepseek;
}

// Each layer's block of tokens, or 0 for a window alone. The lists may go on to a draft head's layers.
struct Compression {
  int block;
  bool indexed;
};

std::vector<Compression> read_compression(const Json& config, size_t layers) {
  const Json rates = config.object("compress_rates");
  const Compression window{0, false};
  const Compression sparse{config.count("compress_rate_csa", rates.count("compressed_sparse_attention", 4)),
                           true};
  const Compression heavy{config.count("compress_rate_hca", rates.count("heavily_compressed_attention", 128)),
                          false};
  for (const Compression& kind : {sparse, heavy}) check_block(config, "compress_rates", kind.block);

  std::vector<Compression> kinds;
  const char* key = config.has("layer_types") ? "layer_types" : "compress_ratios";
  for (const std::string& type : config.texts("layer_types")) {
    if (type == "sliding_attention")
      kinds.push_back(window);
    else if (type == "compressed_sparse_attention")
      kinds.push_back(sparse);
    else if (type == "heavily_compressed_attention")
      kinds.push_back(heavy);
    else
      config.reject(key, "sliding_attention, compressed_sparse_attention or heavily_compressed_attention");
  }
  for (const int64_t ratio : kinds.empty() ? config.integers("compress_ratios") : std::vector<int64_t>()) {
    if (ratio != 0 && ratio != 4 && ratio != 128) config.reject(key, "0, 4 or 128 for each layer");
    kinds.push_back(ratio == 0 ? window : ratio == 4 ? sparse : heavy);
  }
  if (kinds.size() < layers) config.reject(key, "as long as the model has layers");
  return kinds;
}

// Only the layers with compressed entries stretch their frequencies, and by default not their amplitude.
RopeSpec read_v4_rope(const Json& config, int head_width, bool compressed) {
  const Json all = rope_parameters(config);
  const bool by_kind = all.has("main") && all.has("compress");
  const Json section = by_kind      ? all.object(compressed ? "compress" : "main")
                       : compressed ? all
                                    : all.object("main");
  const double given = config.count("qk_rope_head_dim", head_width / 8, 0) / static_cast<double>(head_width);
  const double share = config.positive("partial_rotary_factor", given);
  const auto width = static_cast<int>(std::lround(
      head_width * std::min(by_kind ? section.positive("partial_rotary_factor", share) : share, 2.0)));
  EX_CHECK(width > 0 && width % 2 == 0 && width <= head_width, "{}: {} of a head's {} elements cannot rotate",
           config.origin(), width, head_width);
  const double theta =
      compressed ? config.positive("compress_rope_theta", 160000) : config.positive("rope_theta", 1e4);
  RopeSpec rope = read_rope(config, section, width, by_kind ? section.positive("rope_theta", theta) : theta);
  rope.interleaved = true;
  if (!by_kind && !section.has("attention_factor")) rope.amplitude = 1;
  if (!std::isfinite(rope.amplitude)) config.reject("rope_parameters", "such that the amplitude is finite");
  return rope;
}

// The published files say only FP8 in their quantization_config, and this of their routed experts.
void read_expert_format(const Json& config, ModelSpec& spec) {
  Quantization& declared = spec.quantization;
  const std::string given =
      config.text("expert_dtype", config.object("quantization_config").text("expert_dtype", ""));
  if (given != "fp4" || (declared.format != Format::fp8 && declared.format != Format::fp8_ue8m0)) return;
  const auto declare = [&](const std::string& layer) {
    declared.named[canonical_module(layer + "ffn.experts")] = Format::mxfp4;
    for (const char* module : {"attn.wq_a", "attn.wq_b", "attn.wkv", "attn.wo_a", "attn.wo_b",
                               "attn.indexer.wq_b", "ffn.shared_experts"})
      declared.named[canonical_module(layer + module)] = declared.format;
  };
  for (size_t i = 0; i < spec.layers.size(); ++i) declare(fmt::format("layers.{}.", i));
  declare("mtp.0.");
  for (const char* module : {"mtp.0.e_proj", "mtp.0.h_proj"}) declared.named[module] = declared.format;
}

}  // namespace

void check_indexer(const Json& config, const Json::Key& budget_key, const ModelSpec& spec,
                   IndexerSpec& indexer) {
  check_block(config, {"index_kpool", "indexer_compress_ratio", "compress_rates"}, indexer.block);
  if (indexer.budget < 1) config.reject(budget_key, "at least one block of tokens");
  EX_CHECK(int64_t{indexer.heads + 1} * indexer.width <= 2 * kMaxWidth,
           "{}: an indexer of {} heads of {} is too large", config.origin(), indexer.heads, indexer.width);
  EX_CHECK(2 * std::ssize(indexer.rope.frequencies) <= indexer.width,
           "{}: {} elements rotate, and the indexer's heads have {}", config.origin(),
           2 * indexer.rope.frequencies.size(), indexer.width);
  indexer.budget = min(indexer.budget, ceil_div(spec.max_positions, indexer.block));
}

// Its MLA pairs neighbours as it rotates, but its indexer pairs halves.
void deepseek_v32_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  use_sparse_mla(config, family, spec, 64, false);
}

void glm_dsa_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  use_sparse_mla(config, family, spec, 32, true);
}

void glm5_next_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  if (config.count("qk_rope_head_dim", 0, 0) != 0) config.reject("qk_rope_head_dim", "0");
  for (const char* key : {"index_kpool_always_select_tail", "index_kpool_compress", "mhc"}) {
    if (!config.flag(key, true)) config.reject(key, "true");
  }
  MlaSpec mla = read_sparse_mla(config, family, 32);
  mla.eps = norm_eps(config, family);
  IndexerSpec& indexer = *mla.indexer;
  indexer.gated = true;
  indexer.block = config.count("index_kpool", 16);
  if (indexer.budget % indexer.block != 0) config.reject("index_topk", "a multiple of index_kpool");
  indexer.budget /= indexer.block;
  check_indexer(config, "index_topk", spec, indexer);

  KdaSpec kda = read_kda(config, family, 64);
  const Json linear = config.object("linear_attn_config");
  if (!linear.has("gate_lower_bound")) {
    // transformers reads an absent bound as -5, and a null one as none.
    const bool unbounded = std::ranges::count(config.keys(), "linear_lower_bound") > 0 &&
                           !config.has("linear_lower_bound") &&
                           !linear.flag("safe_gate", config.has("linear_attn_config"));
    kda.lower_bound = unbounded ? 0 : real(config.number("linear_lower_bound", -5));
    if (!unbounded && !(kda.lower_bound < 0)) config.reject("linear_lower_bound", "negative");
  }
  for (size_t i = 0; i < spec.layers.size(); ++i) spec.layers[i].mixer = i % 4 == 3 ? MixerSpec(mla) : kda;
  read_layer_list(config, "layer_types", spec, [&](LayerSpec& layer, const std::string& kind) {
    const bool attends =
        kind == "indexed_attention" || kind == "deepseek_sparse_attention" || kind == "full_attention";
    if (!attends && kind != "linear_attention")
      config.reject("layer_types", "indexed_attention or linear_attention");
    layer.mixer = attends ? MixerSpec(mla) : kda;
  });
  share_indexers(config, spec);
  read_hyper_connections(config, family, spec, HyperSpec::Ending::mean);
  spec.mtp_kind = MtpKind::deepseek;
}

void deepseek_v4_mixers(const Json& config, const Family& family, ModelSpec& spec) {
  CompressedSpec window{.heads = config.count("num_attention_heads"),
                        .head_width = config.count("head_dim", 512),
                        .query_latent = config.count("q_lora_rank", 1024),
                        .groups = config.count("o_groups", 8),
                        .group_rank = config.count("o_lora_rank", 1024),
                        .window = config.count("sliding_window", 128),
                        .eps = norm_eps(config, family)};
  if (config.count("num_key_value_heads", 1) != 1) config.reject("num_key_value_heads", "1");
  if (window.heads % window.groups != 0) config.reject("o_groups", "a divisor of num_attention_heads");
  if (int64_t{window.heads} * window.head_width > Json::kMaxCount || window.head_width > kMaxWidth)
    config.reject("head_dim", "smaller");
  if (int64_t{window.groups} * window.group_rank > Json::kMaxCount) config.reject("o_lora_rank", "smaller");
  window.scale = real(std::pow(window.head_width, -0.5));

  const std::vector<Compression> kinds = read_compression(config, spec.layers.size());
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    CompressedSpec own = window;
    own.block = kinds[i].block;
    own.rope = read_v4_rope(config, own.head_width, own.block > 0);
    if (kinds[i].indexed) {
      IndexerSpec& indexer = own.indexer.emplace(read_indexer(config, 64, 512));
      indexer.kind = IndexerSpec::Kind::compressed;
      indexer.block = own.block;
      indexer.eps = own.eps;
      indexer.rope = own.rope;
      check_indexer(config, "index_topk", spec, indexer);
    }
    spec.layers[i].mixer = own;
  }
  read_expert_format(config, spec);
  spec.layer_names = {.mixer_norm = "attn_norm", .ffn_norm = "ffn_norm", .attention = "attn"};
  read_hyper_connections(config, family, spec, HyperSpec::Ending::weighted);
  window.rope = read_v4_rope(config, window.head_width, false);
  spec.mtp_mixer = window;
  // Some releases announce a head, and have a DSpark draft in its place.
  if (!config.has("dspark_target_layer_ids")) spec.mtp_kind = MtpKind::deepseek_v4;
}

}  // namespace expertly::readers
