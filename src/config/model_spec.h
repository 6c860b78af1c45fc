// A checkpoint's config files as plain values. A family is one of these, not a class.
#pragma once

#include <variant>

#include "config/quantization.h"
#include "expertly/moe.h"
#include "ops/ngram_op.h"

namespace expertly {

// How a family's files spell its MoE block. Any spelling loads; errors and exports use this one.
struct MoeNames {
  std::string block = "mlp";
  std::string router = "gate";
  std::string gate = "gate_proj", up = "up_proj", down = "down_proj";
  std::string shared = "shared_experts";
  std::string fused_up = "experts.gate_up_proj", fused_down = "experts.down_proj";
  std::string correction_bias = "gate.e_score_correction_bias";
  std::string latent_down = "routed_expert_down_proj", latent_up = "routed_expert_up_proj";
  bool fused_mlps = false;  // a shared expert or a dense MLP has its gate and up in one tensor

  bool operator==(const MoeNames&) const = default;
};

// How a family's files spell a layer's modules.
struct LayerNames {
  std::string mixer_norm = "input_layernorm", ffn_norm = "post_attention_layernorm";
  std::string attention = "self_attn", mamba = "mamba", mlp = "mlp";

  bool operator==(const LayerNames&) const = default;
};

// With no frequencies, nothing rotates.
struct RopeSpec {
  std::vector<float> frequencies;
  bool interleaved = false;
  float amplitude = 1;

  bool operator==(const RopeSpec&) const = default;
};

// What chooses the tokens that sparse attention sees. They come in blocks, and each block has one key.
struct IndexerSpec {
  enum class Kind : uint8_t {
    deepseek,    // a LayerNorm on each token's key, and a learnt weight for each head
    qwen,        // a block's key is the mean of its tokens', and the heads weigh the same
    compressed,  // DeepSeek-V4's, whose keys are pooled as its attention's entries are
  };

  Kind kind = Kind::deepseek;
  int heads = 0, width = 0;
  int block = 1;   // a power of two
  int budget = 0;  // of blocks
  float eps = 0;
  RopeSpec rope{};
  bool gated = false;   // of the first kind: a learnt softmax pools a block's keys
  bool shared = false;  // it has no tensors, and repeats the choice of the layer before

  bool operator==(const IndexerSpec&) const = default;
};

// Grouped-query attention.
struct GqaSpec {
  enum class QkNorm : uint8_t { none, each_head, all_heads };
  enum class Gate : uint8_t {  // of the output, before its projection
    none,
    beside_query,  // a sigmoid, whose rows follow each head's own in q_proj
    softplus,      // from g_proj
    softplus_by_head,
  };

  int heads = 0, kv_heads = 0, head_width = 0;
  int window = 0;  // 0 sees the whole history
  QkNorm qk_norm = QkNorm::none;
  float eps = 0;                 // of those norms
  bool zero_centred = false;     // their weights are stored less 1
  bool norms_values = false;     // by their RMS alone
  bool keys_are_values = false;  // before their norms, so there is no v_proj
  Gate gate = Gate::none;
  bool qkv_bias = false, output_bias = false, sinks = false;
  float scale = 0;
  float clip = Activation::kUnbounded;
  RopeSpec rope{};
  std::optional<IndexerSpec> indexer{};

  bool operator==(const GqaSpec&) const = default;
};

// Multi-head latent attention.
struct MlaSpec {
  int heads = 0;
  int query_latent = 0;  // 0 for a direct projection
  int kv_latent = 0;
  int nope_width = 0, rope_width = 0, value_width = 0;
  bool bias = false;
  bool gated = false;  // its output is multiplied by the sigmoid of g_proj
  float scale = 0;
  RopeSpec rope{};
  float eps = 1e-6F;  // of the latents' norms, in most families whatever rms_norm_eps says
  std::optional<IndexerSpec> indexer{};

  int key_width() const { return nope_width + rope_width; }
  bool operator==(const MlaSpec&) const = default;
};

// DeepSeek-V4's attention, over a window of tokens and over entries that each pool a block of them.
struct CompressedSpec {
  int heads = 0, head_width = 0;
  int query_latent = 0;
  int groups = 0, group_rank = 0;  // runs of heads, and what each is projected to before they are joined
  int window = 0;
  int block = 0;  // 0 for the window alone
  float eps = 0;
  float scale = 0;
  RopeSpec rope{};
  std::optional<IndexerSpec> indexer{};  // with one, an entry pools the block before its own too

  bool operator==(const CompressedSpec&) const = default;
};

// Gated DeltaNet. ops/recurrent.h has the formulas of this and the next two.
struct DeltaNetSpec {
  int key_heads = 0, heads = 0;
  int key_width = 0, value_width = 0;
  int taps = 0;
  bool interleaved = false;   // its input projections are two matrices, ordered by key head
  bool sigmoid_gate = false;  // rather than SiLU
  float eps = 0;

  bool operator==(const DeltaNetSpec&) const = default;
};

// Kimi Delta Attention.
struct KdaSpec {
  int heads = 0, width = 0;
  int taps = 0;
  bool full_rank_gate = false;
  float lower_bound = 0;  // of the decay's logarithm, or 0 for none
  float eps = 0;

  bool operator==(const KdaSpec&) const = default;
};

struct MambaSpec {
  int heads = 0, head_width = 0;
  int groups = 0, state_size = 0;
  int taps = 0;
  bool bias = false, convolution_bias = false;
  float min_time_step = 0, max_time_step = Activation::kUnbounded;
  float eps = 0;

  bool operator==(const MambaSpec&) const = default;
};

// The block of a layer through which tokens see each other.
using MixerSpec = std::variant<GqaSpec, MlaSpec, CompressedSpec, DeltaNetSpec, KdaSpec, MambaSpec>;

// stream += scale * block(rms_norm(stream))
struct PreNormSpec {
  float eps = 0;
  float scale = 1;
  bool zero_centred = false;  // the norm's weight is stored less 1

  bool operator==(const PreNormSpec&) const = default;
};

// stream += block(rms_norm(a softmax mix of the stream and of what it was at the start of each block of
// layers))
struct AttentionResidualSpec {
  float eps = 0;
  bool starts_block = false;

  bool operator==(const AttentionResidualSpec&) const = default;
};

// stream += rms_norm(block(rms_norm(stream))), and each layer ends by scaling the stream.
struct SandwichSpec {
  float eps = 0;

  bool operator==(const SandwichSpec&) const = default;
};

// Manifold-constrained hyper-connections. ops/streams_op.h has the formulas of this and the next.
struct HyperSpec {
  enum class Ending : uint8_t { weighted, mean };  // how the streams become one, after the last layer

  float eps = 0;
  float floor = 0;  // keeps every weight above zero
  int sinkhorn_rounds = 0;
  Ending ending = Ending::weighted;

  bool operator==(const HyperSpec&) const = default;
};

struct GatedResidualSpec {
  float eps = 0;
  int rank = 0;  // of the gates' projection

  bool operator==(const GatedResidualSpec&) const = default;
};

// How a block reads the residual stream, and adds to it.
using ResidualSpec =
    std::variant<PreNormSpec, AttentionResidualSpec, SandwichSpec, HyperSpec, GatedResidualSpec>;

// An n-gram embedding, which needs a gated residual. ops/ngram_op.h has its formulas.
struct NgramSpec {
  NgramHash hash;
  int width = 0;  // of all the heads' rows
  int taps = 0;
  int rows = 0, shards = 0;  // of the table, and the tensors that files cut it into
  float eps = 0;

  bool operator==(const NgramSpec&) const = default;
};

struct LayerSpec {
  bool has_experts = false;  // its feed-forward block is ModelSpec::moe, and not an MLP
  bool hashed = false;       // a table of token ids chooses its experts
  bool beside_mlp = false;   // an MLP runs beside its experts, as in model/parallel_ffn.h

  // These are read only with Scope::whole_model.
  bool has_mixer = true, has_ffn = true;
  int dense_size = 0;
  bool dense_bias = false;
  MixerSpec mixer{};
  ResidualSpec residual{};
  std::optional<NgramSpec> ngram{};

  bool operator==(const LayerSpec&) const = default;
};

// The kind of multi-token-prediction head that a family's checkpoints may have. config/mtp.h describes each.
enum class MtpKind : uint8_t { none, deepseek, qwen, nemotron, deepseek_v4, qwen4 };

struct ModelSpec {
  std::string family;
  int hidden_size = 0;
  std::vector<LayerSpec> layers;
  MoeSpec moe;
  MoeNames names;
  bool expects_correction_bias = false;
  Quantization quantization;

  // These are read only with Scope::whole_model.
  LayerNames layer_names;
  int vocab_size = 0, max_positions = 0;
  MtpKind mtp_kind = MtpKind::none;
  std::optional<MixerSpec> mtp_mixer;  // if it is unlike the model's last attention
  int prediction_layers = 0;           // the heads that the config announces, which the files may lack
  int shared_budget = 0;               // of the indexers, if some layers repeat the choice of others
  bool tied_embeddings = false;
  float embedding_scale = 1, logit_scale = 1;
  float logit_cap = 0;  // if positive, logits become cap * tanh(logit / cap)
  std::vector<int> end_tokens;
  DType kv_dtype = DType::bf16;  // the user's choice, not the config's

  bool operator==(const ModelSpec&) const = default;
};

enum class Scope : uint8_t { moe_blocks, whole_model };

ModelSpec read_model_spec(const std::filesystem::path& folder_or_config, Scope scope);

// `outer` is the whole of config.json, and `folder` has the other config files.
ModelSpec read_model_spec(const Json& outer, const std::filesystem::path& folder, Scope scope);

}  // namespace expertly
