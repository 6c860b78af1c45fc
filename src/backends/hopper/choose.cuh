// route_token's choice of experts, by a warp that keeps the keys in registers. It leaves out the weights,
// which only the final sum needs, and the rules that take more than a sort key.
#pragma once

#include "backends/cuda/teams.cuh"
#include "backends/hopper/chain.h"
#include "backends/hopper/rules.cuh"
#include "backends/ptx/registers.cuh"
#include "ops/route.h"

namespace expertly::hopper {

// Replaces each value by body(value, index), with one copy of the body's code.
template <int kCount, class Body>
__device__ __forceinline__ void transform_in_turn(float (&values)[kCount], const Body& body) {
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const float result = body(values[0], i);
#pragma unroll
    for (int j = 1; j < kCount; ++j) values[j - 1] = values[j];
    values[kCount - 1] = result;
  }
}

// sigmoid()'s own steps and result, down to 2^-126, without its division's branch.
__device__ __forceinline__ float straight_sigmoid(float x) {
  const float denominator = ptx::min_nan(1 + expf(-x), 0x1p126F);
  const float guess = ptx::rcp_approx(denominator);
  return fmaf(guess, fmaf(-denominator, guess, 1), guess);
}

// A lane has the experts lane, lane + 32 and so on, of at most kExperts.
template <int kExperts, class Rules = AnyRules>
class Chooser {
 public:
  // It reads only weights.
  __device__ explicit Chooser(const RouteOp& op) : op_(op) {
    bool corrects = false;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      biases_[i] = load_or_zero(op.correction_bias, i);
      corrects |= fabsf(biases_[i]) > 0;
    }
    corrected_ = __any_sync(gpu::kAllLanes, corrects);
    sorts_by_ = sorts_by();
    if (kHasRoom && sorts_by_ == SortBy::logits && op.logit_bias) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) biases_[i] = load_or_zero(op.logit_bias, i);
    }
  }

  // Returns the id of choice i in lane i.
  __device__ __forceinline__ int choose(const float2* halves) {
    if (!kHasRoom)
      lane_ = gpu::opaque_lane();  // else a loop over tokens would keep each address in a register
    float values[kEach];
    // With no predicates, the loads are all in flight together.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float2 products = __ldcg(halves + static_cast<uint32_t>(::min(lane_ + 32 * i, op_.experts - 1)));
      values[i] = products.x + products.y;
    }
    if (!kHasRoom || sorts_by_ == SortBy::any_rule) [[unlikely]] {
      apply_any_rule(values);
    } else {
      if (sorts_by_ == SortBy::corrected_sigmoids) {
#pragma unroll
        for (float& value : values) value = straight_sigmoid(value);
      }
#pragma unroll
      for (int i = 0; i < kEach; ++i) values[i] += biases_[i];
    }
    return best_of(values);
  }

 private:
  using Warp = gpu::WarpTeam;
  enum class SortBy : uint8_t { logits, corrected_sigmoids, any_rule };

  static constexpr int kEach = kExperts / 32;
  static constexpr bool kHasRoom = kEach <= 8;  // in registers, for biases and rough keys
  static constexpr uint32_t kIdBits = kExperts - 1;

  __device__ Routing rule() const { return Rules::of(op_.rule); }

  __device__ SortBy sorts_by() const {
    if (rule().soft_cap > 0) return SortBy::any_rule;
    if (!corrected_) return SortBy::logits;
    return rule().scoring == Routing::Scoring::sigmoid && !op_.logit_bias ? SortBy::corrected_sigmoids
                                                                          : SortBy::any_rule;
  }

  __device__ bool own(int i) const { return 32 * i < op_.experts - lane_; }
  __device__ float load_or_zero(const float* values, int i) const {
    return values && own(i) ? (values + lane_)[32 * i] : 0;
  }

  // From the router's products to what the experts are sorted by.
  __device__ __forceinline__ void apply_any_rule(float (&values)[kEach]) const {
    if (op_.logit_bias || rule().soft_cap > 0) {
      transform_in_turn(values, [&](float logit, int i) {
        return own(i) ? capped(rule(), logit + load_or_zero(op_.logit_bias, i)) : logit;
      });
    }
    if (!corrected_) return;
    if (!kHasRoom && rule().scoring == Routing::Scoring::sigmoid) {
#pragma unroll
      for (float& value : values) value = straight_sigmoid(value);
    } else {
      float top = -INFINITY, total = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) top = own(i) ? fmaxf(top, values[i]) : top;
      top = Warp::max(top);
      transform_in_turn(values, [&](float logit, int i) {
        total += own(i) ? expf(logit - top) : 0;
        return logit;
      });
      total = Warp::sum(total);
      transform_in_turn(values,
                        [&](float logit, int) { return score_of(rule().scoring, logit, top, total); });
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] += kHasRoom ? biases_[i] : load_or_zero(op_.correction_bias, i);
  }

  __device__ __forceinline__ int best_of(const float (&values)[kEach]) const {
    uint32_t keys[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = own(i) ? sort_key(values[i]) : 0;
    if constexpr (kHasRoom) {
      const uint32_t own_rough = roughly_best(keys);
      const bool near = (own_rough ^ __shfl_down_sync(gpu::kAllLanes, own_rough, 1)) <= kIdBits;
      if (!__any_sync(gpu::kAllLanes, near && lane_ < op_.rule.top_k)) [[likely]]
        return static_cast<int>(lane_ < op_.rule.top_k ? ~own_rough & kIdBits : 0);
    }
    return exactly_best(keys);
  }

  // With its id in the lowest bits every key is different, so one reduction finds the next. Their order is
  // the true one unless two neighbours differ only there. Lane i gets the i-th, as far as one past the last
  // choice.
  __device__ __forceinline__ uint32_t roughly_best(const uint32_t (&keys)[kEach]) const {
    constexpr int kAtOnce = 9;  // the usual eight choices, with no branch
    uint32_t rough[kEach], last = 0, own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) rough[i] = (keys[i] | kIdBits) - (32 * i + lane_);
    int first = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int choice = 0; choice < kAtOnce; ++choice) {
        uint32_t nearest = 0;  // the keys below the last one wrap round to the top
#pragma unroll
        for (const uint32_t key : rough) nearest = ::max(nearest, key - last);
        last += __reduce_max_sync(gpu::kAllLanes, nearest);
        own = lane_ - first == choice ? last : own;
      }
    } while ((first += kAtOnce) <= op_.rule.top_k);
    return own;
  }

  __device__ __forceinline__ int exactly_best(uint32_t (&keys)[kEach]) const {
    int chosen = 0;
#pragma unroll 1
    for (int choice = 0; choice < op_.rule.top_k; ++choice) {
      uint32_t best = 0;
#pragma unroll
      for (const uint32_t key : keys) best = ::max(best, key);
      int first = 0;
#pragma unroll
      for (int i = kEach - 1; i >= 0; --i) first = keys[i] == best ? 32 * i : first;
      const bool leads = best == __reduce_max_sync(gpu::kAllLanes, best);
      const int winner = __reduce_min_sync(gpu::kAllLanes, leads ? first + lane_ : INT32_MAX);
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = winner - lane_ == 32 * i ? 0 : keys[i];
      if (lane_ == choice) chosen = winner;
    }
    return chosen;
  }

  const RouteOp& op_;
  int lane_ = gpu::opaque_lane();
  float biases_[kEach];  // the corrections, or if there are none the logits' biases
  bool corrected_;
  SortBy sorts_by_;
};

// Calls body<kExperts>() with the smallest size of Chooser that suits.
template <class Body>
void with_chooser(const RouteOp& op, const Body& body) {
  if (op.experts <= 128) return body.template operator()<128>();
  if (op.experts <= 256) return body.template operator()<256>();
  body.template operator()<kMaxChosenAmong>();
}

}  // namespace expertly::hopper
