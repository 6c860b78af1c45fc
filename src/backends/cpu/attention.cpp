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

}  // namespace

void attend_head(const AttentionOp& op, int sequence, int token, int head) {
  const int* pages = op.batch.pages + op.batch.page_starts[sequence];
  const int kv_head = head / (op.heads / op.cache.heads);
  const int end = op.batch.positions[token] + 1;
  const int first = op.window > 0 ? std::max(end - op.window, 0) : 0;
  const int64_t place = int64_t{token} * op.heads + head;
  const auto entry = [&](int key) {
    return op.cache.entry(pages[key / kPageTokens] * kPageTokens + key % kPageTokens, kv_head);
  };

  thread_local std::vector<float> memory;
  memory.assign(op.value_width + end - first, 0);
  float* sums = memory.data();
  float* scores = sums + op.value_width;

  float top = op.sinks ? op.sinks[head] : -INFINITY;
  for (int key = first; key < end; ++key) {
    scores[key - first] = op.scale * dot(op.queries + place * op.key_width, entry(key), op.key_width);
    top = std::max(top, scores[key - first]);
  }
  float total = op.sinks ? expf(op.sinks[head] - top) : 0;
  for (int key = first; key < end; ++key) {
    const float weight = expf(scores[key - first] - top);
    total += weight;
    add_scaled(sums, entry(key) + op.value_column, weight, op.value_width);
  }
  for (int i = 0; i < op.value_width; ++i) op.y[place * op.value_width + i] = bf16(sums[i] / total);
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(attend_head);

void attend_head(const AttentionOp& op, int sequence, int token, int head) {
  HWY_DYNAMIC_DISPATCH(attend_head)(op, sequence, token, head);
}

}  // namespace expertly::cpu
#endif
