#include <algorithm>
#include <vector>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
constexpr Floats kFloats;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));

HWY_INLINE hn::Vec<Floats> load(const bf16* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Floats>(),
                                          reinterpret_cast<const hwy::bfloat16_t*>(from)));
}

HWY_INLINE float dot(const bf16* a, const bf16* b, int width) {
  auto sums = hn::Zero(kFloats);
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) sums = hn::MulAdd(load(a + i), load(b + i), sums);
  float sum = hn::GetLane(hn::SumOfLanes(kFloats, sums));
  for (; i < width; ++i) sum += static_cast<float>(a[i]) * static_cast<float>(b[i]);
  return sum;
}

HWY_INLINE void add_scaled(float* sums, const bf16* values, float weight, int width) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    hn::StoreU(hn::MulAdd(hn::Set(kFloats, weight), load(values + i), hn::LoadU(kFloats, sums + i)), kFloats,
               sums + i);
  }
  for (; i < width; ++i) sums[i] += weight * static_cast<float>(values[i]);
}

// One token's one head, in either form.
class Head {
 public:
  Head(const AttentionOp& op, const ExpandedAttentionOp* expanded, int token, int head)
      : op_(op), expanded_(expanded), place_(int64_t{token} * op.heads + head), kv_head_(head / op.group()) {
    const Batch& batch = op.batch;
    const auto sequence = std::upper_bound(batch.token_starts, batch.token_starts + batch.sequences, token) -
                          batch.token_starts - 1;
    pages_ = batch.pages + batch.page_starts[sequence];
    if (!expanded) return;
    const int64_t first_row =
        int64_t{batch.page_starts[sequence] - batch.page_starts[batch.decoding]} * kPageTokens;
    const int64_t width = expanded->key_width + expanded->value_width;
    own_query_ = expanded->queries + token * expanded->query_stride +
                 int64_t{head} * (expanded->key_width + expanded->rotary_width());
    own_stride_ = expanded->heads * width;
    own_entries_ = expanded->entries + first_row * own_stride_ + (head - expanded->first_head) * width;
  }

  float score(int key) const {
    const bf16* query = op_.queries + place_ * op_.key_width;
    if (!expanded_) return dot(query, entry(key), op_.key_width);
    return dot(own_query_, own_entries_ + key * own_stride_, expanded_->key_width) +
           dot(query + op_.value_width, entry(key) + op_.value_width, expanded_->rotary_width());
  }

  const bf16* value(int key) const {
    return expanded_ ? own_entries_ + key * own_stride_ + expanded_->key_width
                     : entry(key) + op_.value_column;
  }
  int value_width() const { return expanded_ ? expanded_->value_width : op_.value_width; }
  bf16* y() const { return (expanded_ ? expanded_->y : op_.y) + place_ * value_width(); }

 private:
  const bf16* entry(int key) const {
    return op_.cache.entry(pages_[key / kPageTokens] * kPageTokens + key % kPageTokens, kv_head_);
  }

  const AttentionOp& op_;
  const ExpandedAttentionOp* expanded_;
  int64_t place_;
  int kv_head_;
  const int* pages_;
  const bf16* own_query_ = nullptr;
  const bf16* own_entries_ = nullptr;
  int64_t own_stride_ = 0;
};

}  // namespace

void attend_head(const AttentionOp& op, const ExpandedAttentionOp* expanded, int token, int head) {
  const Head own(op, expanded, token, head);
  const int width = own.value_width();
  const int end = op.batch.positions[token] + 1;
  const int first = op.window > 0 ? std::max(end - op.window, 0) : 0;

  thread_local std::vector<float> memory;
  memory.assign(width + end - first, 0);
  float* sums = memory.data();
  float* scores = sums + width;

  float top = op.sinks ? op.sinks[head] : -INFINITY;
  for (int key = first; key < end; ++key) {
    scores[key - first] = op.scale * own.score(key);
    top = std::max(top, scores[key - first]);
  }
  float total = op.sinks ? expf(op.sinks[head] - top) : 0;
  for (int key = first; key < end; ++key) {
    const float weight = expf(scores[key - first] - top);
    total += weight;
    add_scaled(sums, own.value(key), weight, width);
  }
  bf16* y = own.y();
  for (int i = 0; i < width; ++i) y[i] = bf16(sums[i] / total);
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(attend_head);

void attend_head(const AttentionOp& op, const ExpandedAttentionOp* expanded, int token, int head) {
  HWY_DYNAMIC_DISPATCH(attend_head)(op, expanded, token, head);
}

}  // namespace expertly::cpu
#endif
