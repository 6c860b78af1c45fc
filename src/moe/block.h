#pragma once

#include "moe/mlp.h"
#include "ranks/token_owners.h"

namespace expertly {

constexpr int kMaxPairs = 1 << 22;  // of tokens and slots; it keeps the kernels' 32-bit indices in range

// Each token's experts and their weights: [tokens, top_k].
struct Choices {
  int* ids;
  float* weights;
};

// One MoE block on BF16 rows: the engine's layers and create_moe's are both this. With several ranks, each
// runs its own experts on every token, and their results are summed. If the ranks have mailboxes, each token
// has one owner instead, whose kernel sends it to its experts. With several attention groups, each has other
// tokens, and ranks/token_owners.h moves them where there are no mailboxes.
class MoeBlock {
 public:
  // Opens the ranks' mailboxes, if the backend can use them. It comes first, and waits for the other ranks.
  static void connect(const Ranks& ranks, const Backend& backend, const MoeSpec& spec, int own_tokens = 0);

  MoeBlock(Layout& layout, const std::string& prefix, const MoeSpec& spec, const MoeNames& names);

  const MoeSpec& spec() const { return spec_; }

  // Enough for any of these calls.
  size_t scratch_bytes(int tokens) const;

  // Each adds its operations to the program. y may be x. `group_tokens` has each attention group's number of
  // tokens, unless all have as many as this one.
  void forward(Program& program, int tokens, const bf16* x, bf16* y, int* ids = nullptr,
               std::span<const int> group_tokens = {}) const;
  void forward(Program& program, int tokens, const bf16* x, Choices choices, bf16* y,
               std::span<const int> group_tokens = {}) const;
  void serve(Program& program, std::span<const int> group_tokens) const;  // for a group with no tokens
  void route(Program& program, int tokens, const bf16* x, Choices choices, bool ids_given = false) const;
  void experts(Program& program, int tokens, const bf16* x, Choices choices, bf16* y,
               std::span<const int> group_tokens = {}) const;

 private:
  struct Buffers;
  struct Latent {
    Weights down, up;
    const float* norm;
  };

  void require_router() const;
  RouteOp route_op(int tokens, const bf16* x, Choices choices, float* shared_gate) const;
  ExpertsOp experts_op(int tokens, const bf16* x, Choices choices, bf16* y) const;
  MoeOp with_shared(ExpertsOp experts, const Buffers& buffers) const;
  Peers peers_for(int tokens) const;
  void emit(Program& program, const MoeOp& op, const Buffers& buffers) const;
  void emit_over_ranks(Program& program, MoeOp op, const Buffers& buffers) const;
  void emit_with_peers(Program& program, MoeOp op) const;
  void emit_over_groups(Program& program, MoeOp op, std::span<const int> group_tokens) const;
  void emit_exchange(Program& program, const ExpertsOp& own, const TokenOwners& owners) const;

  const Backend* backend_;
  Ranks ranks_;
  MoeSpec spec_;
  Share own_;  // of the experts
  Weights router_, up_, down_;
  const float* correction_bias_ = nullptr;
  std::optional<Mlp> shared_;
  std::optional<Latent> latent_;
};

}  // namespace expertly
