// route_token's choice of experts, by a warp that keeps the keys in registers. It leaves out the weights,
// which only the final sum needs, and the rules that take more than a sort key.
#pragma once

#include "backends/cuda/teams.cuh"
#include "backends/hopper/chain.h"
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

// What the experts are sorted by. The usual two have code of their own, as a jump over the others' would cost
// an instruction cache miss.
enum class SortBy : uint8_t { logits, corrected_sigmoids, any_rule };

// A lane has the experts lane, lane + 32 and so on, kEach in all.
template <int kEach>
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
    if (sorts_by() != SortBy::logits || !op.logit_bias) return;
#pragma unroll
    for (int i = 0; i < kEach; ++i) biases_[i] = load_or_zero(op.logit_bias, i);
  }

  __device__ SortBy sorts_by() const {
    if (op_.rule.soft_cap > 0 || kEach > 8) return SortBy::any_rule;  // more would spill registers
    if (!corrected_) return SortBy::logits;
    return op_.rule.scoring == Routing::Scoring::sigmoid && !op_.logit_bias ? SortBy::corrected_sigmoids
                                                                            : SortBy::any_rule;
  }

  // Returns the id of choice i in lane i.
  template <SortBy kSortBy>
  __device__ __forceinline__ int choose(const float2* halves) const {
    float values[kEach];
    // With no predicates, the loads are all in flight together.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float2 products = __ldcg(halves + static_cast<uint32_t>(::min(lane_ + 32 * i, op_.experts - 1)));
      values[i] = products.x + products.y;
    }
    if constexpr (kSortBy == SortBy::any_rule) {
      if (op_.logit_bias || op_.rule.soft_cap > 0) {
        transform_in_turn(values, [&](float logit, int i) {
          return own(i) ? capped(op_.rule, logit + load_or_zero(op_.logit_bias, i)) : logit;
        });
      }
      if (corrected_) correct(values);
    } else {
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        values[i] = (kSortBy == SortBy::logits ? values[i] : straight_sigmoid(values[i])) + biases_[i];
    }
    return best_of(values);
  }

 private:
  using Warp = gpu::WarpTeam;

  __device__ bool own(int i) const { return 32 * i < op_.experts - lane_; }
  __device__ float load_or_zero(const float* values, int i) const {
    return values && own(i) ? (values + lane_)[32 * i] : 0;
  }

  // From logits to scores, with their corrections.
  __device__ __forceinline__ void correct(float (&values)[kEach]) const {
    if (op_.rule.scoring == Routing::Scoring::sigmoid) {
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
                        [&](float logit, int) { return score_of(op_.rule.scoring, logit, top, total); });
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] += load_or_zero(op_.correction_bias, i);
  }

  __device__ __forceinline__ int best_of(const float (&values)[kEach]) const {
    uint32_t keys[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = own(i) ? sort_key(values[i]) : 0;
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
  float biases_[kEach];  // of what the usual rules sort by
  bool corrected_;
};

// Calls wake(), and then use(token, id) for every `step`-th token from `first` on, with the id of choice i in
// lane i.
template <class Wake, class Use>
__device__ __forceinline__ void choose(const RouteOp& op, const float* logits, int first, int step,
                                       const Wake& wake, const Use& use) {
  const auto choose_among = [&]<int kExperts> {
    const Chooser<kExperts / 32> chooser(op);
    const auto choose_by = [&]<SortBy kSortBy> {
      wake();
#pragma unroll 1
      for (int token = first; token < op.tokens; token += step)
        use(token, chooser.template choose<kSortBy>(reinterpret_cast<const float2*>(logits) +
                                                    token * op.router.rows));
    };
    switch (chooser.sorts_by()) {
      case SortBy::logits: return choose_by.template operator()<SortBy::logits>();
      case SortBy::corrected_sigmoids: return choose_by.template operator()<SortBy::corrected_sigmoids>();
      case SortBy::any_rule: return choose_by.template operator()<SortBy::any_rule>();
    }
  };
  if (op.experts <= 128) return choose_among.template operator()<128>();
  if (op.experts <= 256) return choose_among.template operator()<256>();
  choose_among.template operator()<kMaxChosenAmong>();
}

}  // namespace expertly::hopper
