#pragma once

#include <functional>
#include <variant>

#include "model/attention.h"
#include "model/heads.h"
#include "moe/block.h"

namespace expertly {

// Is called after each attention block and each MLP has been launched, with its input and its output.
using BlockObserver = std::function<void(const bf16* x, const bf16* y)>;

// One forward pass. All pointers are the device's.
struct Pass {
  Batch batch;
  const int* token_ids = nullptr;
  bf16* cache = nullptr;  // [layers, cache_pages, ...]
  int cache_pages = 0;
  bool batch_invariant = false;
  bf16* hidden = nullptr;  // [tokens, hidden_size]: the result, after the final norm
  int* experts = nullptr;  // [MoE layers, tokens, top_k]
  BlockObserver observer{};
};

// The one decoder that every family uses.
class Decoder {
 public:
  Decoder(Layout& layout, const ModelSpec& spec);

  const ModelSpec& spec() const { return spec_; }
  const Backend& backend() const { return *backend_; }
  const Ranks& ranks() const { return ranks_; }
  int experts_per_token() const;  // over all layers
  size_t page_bytes() const;      // likewise

  size_t scratch_bytes(int tokens, int head_rows) const;
  void forward(const Pass& pass, Context context) const;

  // The logits, [rows, vocab], of the given tokens of a pass.
  void head(const Pass& pass, const int* tokens, int rows, float* logits, Context context) const;

 private:
  struct Buffers;
  struct Layer {
    const float* attention_norm;
    Attention attention;
    const float* mlp_norm;
    std::variant<Mlp, MoeBlock> mlp;
  };

  Layer declare_layer(Layout& layout, int index) const;

  const Backend* backend_;
  Ranks ranks_;
  ModelSpec spec_;
  Heads heads_;
  Weights embedding_, head_;
  Rope rope_;
  std::vector<Layer> layers_;
  const float* final_norm_ = nullptr;
};

}  // namespace expertly
