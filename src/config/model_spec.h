// A checkpoint's config files as plain values. A family is one of these, not a class.
#pragma once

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
};

struct RopeSpec {
  std::vector<float> frequencies;
  bool interleaved = false;
  float amplitude = 1;
};

struct AttentionSpec {
  enum class QkNorm : uint8_t { none, each_head, all_heads };
  struct Latent {
    int query_rank;  // 0 for a direct projection
    int kv_rank, nope_width, rope_width, value_width;
  };

  int heads = 0, kv_heads = 0, head_width = 0;
  std::optional<Latent> latent;  // MLA
  QkNorm qk_norm = QkNorm::none;
  bool qkv_bias = false, output_bias = false, sinks = false;
  float scale = 0;
  float clip = Activation::kUnbounded;
  RopeSpec rope;
};

struct LayerSpec {
  bool has_experts = false;
  bool hashed = false;  // a table of token ids chooses its experts
  int window = 0;
};

struct ModelSpec {
  std::string family;
  int hidden_size = 0;
  std::vector<LayerSpec> layers;
  MoeSpec moe;
  MoeNames names;
  bool expects_correction_bias = false;
  Quantization quantization;

  // The rest is read only for the families whose whole decoder runs.
  int vocab_size = 0, max_positions = 0;
  int prediction_layers = 0;  // multi-token prediction, stored after the real layers and skipped
  AttentionSpec attention;
  int dense_size = 0;
  bool dense_bias = false;
  bool tied_embeddings = false;
  float eps = 0;
  float embedding_scale = 1, branch_scale = 1, logit_scale = 1;
  std::vector<int> end_tokens;
};

enum class Scope : uint8_t { moe_blocks, whole_model };

ModelSpec read_model_spec(const std::filesystem::path& folder_or_config, Scope scope);

}  // namespace expertly
