// route_token's choice of experts, by a warp that keeps the keys in registers. It leaves out the weights,
// which only the final sum needs, and the rules that take more than a sort key.
#pragma once

#include "backends/cuda/teams.cuh"
#include "backends/hopper/skinny/params.h"
#include "ops/route.h"

namespace expertly::hopper::skinny {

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

// Returns the id of choice i in lane i. A lane has the experts lane, lane + 32 and so on, kEach in all.
template <int kEach>
__device__ __forceinline__ int choose_among(const RouteOp& op, const float2* halves, bool corrected) {
  using Warp = gpu::WarpTeam;
  const auto expert = [](int i) { return 32 * i + Warp::rank(); };
  const auto own = [&](int i) { return expert(i) < op.experts; };
  const auto nearest = [&](int i) { return ::min(expert(i), op.experts - 1); };
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float2 products = __ldcg(halves + nearest(i));
    values[i] = products.x + products.y + (op.logit_bias ? op.logit_bias[nearest(i)] : 0);
  }
  if (op.rule.soft_cap > 0) [[unlikely]]
    transform_in_turn(values, [&](float logit, int) { return capped(op.rule, logit); });

  if (corrected && op.rule.scoring == Routing::Scoring::sigmoid) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = sigmoid(values[i]) + op.correction_bias[nearest(i)];
  } else if (corrected) [[unlikely]] {
    float top = -INFINITY, total = 0;
#pragma unroll
    for (const float value : values) top = fmaxf(top, value);
    top = Warp::max(top);
    transform_in_turn(values, [&](float logit, int i) {
      total += own(i) ? expf(logit - top) : 0;
      return logit;
    });
    total = Warp::sum(total);
    transform_in_turn(values, [&](float logit, int i) {
      return score_of(op.rule.scoring, logit, top, total) + op.correction_bias[nearest(i)];
    });
  }

  uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) keys[i] = own(i) ? sort_key(values[i]) : 0;
  int chosen = 0;
#pragma unroll 1
  for (int choice = 0; choice < op.rule.top_k; ++choice) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = ::max(best, key);
    int first = 0;
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) first = keys[i] == best ? expert(i) : first;
    const bool leads = best == __reduce_max_sync(gpu::kAllLanes, best);
    const int winner = __reduce_min_sync(gpu::kAllLanes, leads ? first : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = expert(i) == winner ? 0 : keys[i];
    if (Warp::rank() == choice) chosen = winner;
  }
  return chosen;
}

// `corrected` says that some expert's correction bias is not zero.
__device__ __forceinline__ int choose(const RouteOp& op, const float* logits, int token, bool corrected) {
  const float2* halves = reinterpret_cast<const float2*>(logits) + token * op.router.rows;
  if (op.experts <= 128) return choose_among<4>(op, halves, corrected);
  if (op.experts <= 256) return choose_among<8>(op, halves, corrected);
  return choose_among<kMaxChosenAmong / 32>(op, halves, corrected);
}

}  // namespace expertly::hopper::skinny
