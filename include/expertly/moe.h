// The MoE layer as a library.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "expertly/activation.h"
#include "expertly/collective.h"
#include "expertly/error.h"
#include "expertly/format.h"
#include "expertly/refit.h"
#include "expertly/routing.h"

namespace expertly {

struct MoeSpec {
  int num_experts = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  Routing routing{};
  Activation activation = Activation::swiglu();
  bool expert_bias = false;
  bool has_router = true;     // without one, the caller gives ids and weights
  int shared_size = 0;        // the shared expert's width, or 0 for none
  bool shared_gate = false;   // it is weighted by sigmoid(shared_expert_gate x)
  bool shared_bf16 = false;   // it stays BF16 whatever the routed experts' format
  int latent_size = 0;        // if positive, the routed experts work at this width, between two projections
  float latent_norm_eps = 0;  // if positive, their sum is RMS-normalised before the second
  bool fp8_activations = false;  // MXFP4 experts multiply FP8 tokens: less exact, and faster in large batches
  // How fused float tensors arrive. Shape cannot tell: the matrices may be square.
  bool fused_transposed = false;   // [experts, in, out]
  bool fused_interleaved = false;  // gate and up alternate

  bool operator==(const MoeSpec&) const = default;
};

struct MoeOptions {
  // Float weights are converted to this as they load. By default: BF16, or the checkpoint's own formats.
  std::optional<Format> weight_format{};
  std::string backend = "auto";
  std::string device = "auto";
  bool fp8_activations = false;  // sets the spec's
  // Makes this one rank of the layer. Every rank then makes the same calls, and gets the whole result.
  std::shared_ptr<Collective> collective{};
  // If positive, each rank instead passes tokens of its own, from none to this many, and gets their results.
  int own_tokens = 0;
};

// Memory on the layer's device that a call may overwrite, aligned to 256 bytes. It belongs to one stream
// at a time, and any number of layers may share it.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
  Stream stream = nullptr;
};

// Calls allocate nothing and never wait, so a CUDA graph can capture them. A token's result has the same
// bits in any batch. x and y are [tokens, hidden_size] in float32, float16 or BF16; x may have any
// strides. ids (int32) and weights (float32) are [tokens, top_k].
class Moe {
 public:
  const MoeSpec& spec() const;
  Device device() const;
  std::string_view backend() const;
  size_t weight_bytes() const;
  // A hash layer's experts for each token id, as [vocabulary, top_k] on the host. Empty for other layers.
  const std::vector<int>& experts_by_token() const;
  const std::vector<std::string>& warnings() const;  // about load_moe's checkpoint

  // Empty until mega has waited for another rank in vain. That call's output is NaN, and later calls throw.
  std::string failure() const;

  // A refit of one bucket, whose coverage is checked before anything is written.
  void load_weights(std::span<const NamedTensor> tensors, bool allow_partial_loading = false);
  Refit refit(bool partial = false);
  int64_t weight_version() const;
  std::map<std::string, uint64_t> checksums() const;

  size_t scratch_bytes(int64_t max_tokens) const;
  void forward(const Tensor& x, const Tensor& y, Workspace workspace) const;
  // The whole block, with the caller's routing.
  void forward(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
               Workspace workspace) const;
  void route(const Tensor& x, const Tensor& ids, const Tensor& weights, Workspace workspace) const;
  // The router's weights for experts that the caller chose.
  void weigh(const Tensor& x, const Tensor& ids, const Tensor& weights, Workspace workspace) const;
  // The routed experts alone. Ids outside [0, num_experts) contribute nothing.
  void experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
               Workspace workspace) const;

 private:
  struct State;
  friend Moe create_moe(const MoeSpec& spec, const MoeOptions& options);
  friend Moe load_moe(const std::filesystem::path& folder, int layer, const MoeOptions& options);
  explicit Moe(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

Moe create_moe(const MoeSpec& spec, const MoeOptions& options = {});
Moe load_moe(const std::filesystem::path& folder, int layer, const MoeOptions& options = {});

// Experts whose weights stay in the caller's contiguous tensors: BF16, or on the CPU any float dtype.
struct BorrowedExperts {
  Tensor gate_up;  // [experts, 2 * intermediate, hidden], gate half first; half that without a gate
  Tensor down;     // [experts, hidden, intermediate]
  Activation activation = Activation::swiglu();
  std::optional<Tensor> gate_up_bias{}, down_bias{};  // float32 [experts, rows]

  size_t scratch_bytes(int64_t max_tokens, int top_k) const;
  void run(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
           Workspace workspace) const;
};

}  // namespace expertly
