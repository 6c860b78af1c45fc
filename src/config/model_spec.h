// A checkpoint's config files as plain values. A family is one of these, not a class.
#pragma once

#include <variant>

#include "config/quantization.h"
#include "expertly/moe.h"

namespace expertly {

// How a family's files spell its MoE block. Any spelling loads; errors and exports use this one.
struct MoeNames {
  std::string block = "mlp";
  std::string router = "gate";
  std::string gate = "gate_proj", up = "up_proj", down = "down_proj";
  std::string shared = "shared_experts";
  std::string fused_up = "experts.gate_up_proj", fused_down = "experts.down_proj";
  std::string correction_bias = "gate.e_score_correction_bias";

  bool operator==(const MoeNames&) const = default;
};

struct RopeSpec {
  std::vector<float> frequencies;
  bool interleaved = false;
  float amplitude = 1;

  bool operator==(const RopeSpec&) const = default;
};

// Grouped-query attention.
struct GqaSpec {
  enum class QkNorm : uint8_t { none, each_head, all_heads };

  int heads = 0, kv_heads = 0, head_width = 0;
  int window = 0;  // 0 sees the whole history
  QkNorm qk_norm = QkNorm::none;
  float eps = 0;  // of those norms
  bool qkv_bias = false, output_bias = false, sinks = false;
  float scale = 0;
  float clip = Activation::kUnbounded;
  RopeSpec rope{};

  bool operator==(const GqaSpec&) const = default;
};

// Multi-head latent attention.
struct MlaSpec {
  int heads = 0;
  int query_latent = 0;  // 0 for a direct projection
  int kv_latent = 0;
  int nope_width = 0, rope_width = 0, value_width = 0;
  bool bias = false;
  float scale = 0;
  RopeSpec rope{};

  int key_width() const { return nope_width + rope_width; }
  bool operator==(const MlaSpec&) const = default;
};

// The block of a layer through which tokens see each other.
using MixerSpec = std::variant<GqaSpec, MlaSpec>;

// stream += scale * block(rms_norm(stream))
struct PreNormSpec {
  float eps = 0;
  float scale = 1;

  bool operator==(const PreNormSpec&) const = default;
};

// How a block reads the residual stream, and adds to it.
using ResidualSpec = std::variant<PreNormSpec>;

struct LayerSpec {
  bool has_experts = false;  // its feed-forward block is ModelSpec::moe, and not an MLP
  bool hashed = false;       // a table of token ids chooses its experts

  // These are read only with Scope::whole_model.
  int dense_size = 0;
  bool dense_bias = false;
  MixerSpec mixer{};
  ResidualSpec residual{};

  bool operator==(const LayerSpec&) const = default;
};

struct ModelSpec {
  std::string family;
  int hidden_size = 0;
  std::vector<LayerSpec> layers;
  MoeSpec moe;
  MoeNames names;
  bool expects_correction_bias = false;
  Quantization quantization;

  // These are read only with Scope::whole_model.
  int vocab_size = 0, max_positions = 0;
  int prediction_layers = 0;  // multi-token prediction, stored after the real layers and skipped
  bool tied_embeddings = false;
  float embedding_scale = 1, logit_scale = 1;
  std::vector<int> end_tokens;

  bool operator==(const ModelSpec&) const = default;
};

enum class Scope : uint8_t { moe_blocks, whole_model };

ModelSpec read_model_spec(const std::filesystem::path& folder_or_config, Scope scope);

// `outer` is the whole of config.json, and `folder` has the other config files.
ModelSpec read_model_spec(const Json& outer, const std::filesystem::path& folder, Scope scope);

}  // namespace expertly
