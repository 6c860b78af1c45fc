#pragma once

#include "ops/backend.h"

namespace expertly {

// MLA prefill in the expanded form: the cached latents become each head's keys and values, which costs a
// product for each key but less for each pair. It goes by groups of heads, so that its scratch is bounded.
class Expansion {
 public:
  static constexpr size_t kMaxBytes = size_t{512} << 20;

  Expansion() = default;

  // Only the shape's sizes are read. `up` is kv_b_proj, and `context` the longest that a sequence can be.
  Expansion(const Backend& backend, const ExpandedAttentionOp& shape, const Weights& up, int context,
            size_t most_bytes = kMaxBytes);

  // For any batch that fits, and whose sequences are no longer than this.
  size_t scratch_bytes(int max_length) const;

  // Whether the batch's prompts fit, and take less arithmetic than in the absorbed form.
  bool pays(const Batch& batch) const;

  // For a batch that fits. The arguments are as in ExpandedAttentionOp.
  void emit(Program& program, AttentionOp absorbed, const bf16* queries, int64_t query_stride, bf16* y) const;

 private:
  struct Buffers;

  int head_width() const { return shape_.key_width + shape_.value_width; }
  int64_t most_keys() const {
    return shape_.absorbed.cache.is_fp8() ? int64_t{decoded_pages_} * kPageTokens : capacity_;
  }

  const Backend* backend_ = nullptr;
  ExpandedAttentionOp shape_;
  Weights up_;
  int64_t capacity_ = 0;   // keys times heads
  int decoded_pages_ = 0;  // the product reads an FP8 cache through a BF16 copy
};

}  // namespace expertly
