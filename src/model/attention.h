#pragma once

#include "config/model_spec.h"
#include "model/expansion.h"
#include "weights/layout.h"

namespace expertly {

// What all of a step's attention layers share.
struct AttentionStep {
  Batch batch;
  Rope rope;
  int cache_pages = 0;
  bool batch_invariant = false;
};

// One layer's attention, with its projections: grouped-query, or MLA.
class Attention {
 public:
  Attention(Layout& layout, const std::string& prefix, const ModelSpec& model, int window);

  // With no data.
  KvCache cache_shape() const { return core_.cache; }

  size_t scratch_bytes(int tokens) const;
  // The norm comes first, and makes the input.
  void forward(const AttentionStep& step, bf16* cache, const NormOp& norm, bf16* y, Context context) const;

 private:
  struct Buffers;

  void declare_grouped(Layout& layout, const std::string& prefix, int hidden);
  void declare_latent(Layout& layout, const std::string& prefix, const ModelSpec& model);
  void attend_grouped(RopeAttentionOp op, const Buffers& buffers, Context context) const;
  void attend_latent(RopeAttentionOp op, const Buffers& buffers, Context context) const;

  const Backend* backend_;
  AttentionSpec spec_;
  float eps_;
  AttentionOp core_;
  SideBySide inputs_;
  Weights output_;
  const float* query_norm_ = nullptr;
  const float* key_norm_ = nullptr;
  Weights query_up_, key_up_, value_up_;  // MLA only
  std::optional<Expansion> expansion_;
};

}  // namespace expertly
