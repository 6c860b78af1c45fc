// The weights of a token's chosen experts, by a warp. They have route_token's bits.
#pragma once

#include "backends/cuda/teams.cuh"
#include "backends/hopper/rules.cuh"
#include "ops/route.h"

namespace expertly::hopper {

template <class Rules = AnyRules>
class Weigher {
 public:
  // It does all that does not depend on the choice. `logits` is working memory, with room for each expert's.
  __device__ __forceinline__ Weigher(const RouteOp& op, const float2* halves, float* logits)
      : op_(op), logits_(logits) {
#pragma unroll 4
    for (int e = Warp::rank(); e < op.experts; e += 32) {
      const float2 own = __ldcg(halves + e);
      logits[e] = own.x + own.y + (op.logit_bias ? op.logit_bias[e] : 0);
    }
#pragma unroll 1
    for (int e = Warp::rank(); e < op.experts; e += 32)
      top_ = fmaxf(top_, logits[e] = capped(rule(), logits[e]));
    __syncwarp();
    if (rule().scoring != Routing::Scoring::softmax) return;
    top_ = Warp::max(top_);
    total_ = softmax_total(Warp{}, op.experts, [&](int e) { return logits[e]; }, top_);
  }

  // Lane i gives the id of choice i, and gets its weight.
  __device__ __forceinline__ float operator()(int id) const {
    const float score = score_of(rule().scoring, logits_[id], top_, total_);
    float chosen_total = 0;
#pragma unroll 1
    for (int first = 0; first < op_.rule.top_k; first += 8) {
#pragma unroll
      for (int choice = first; choice < first + 8; ++choice)
        chosen_total += __shfl_sync(gpu::kAllLanes, Warp::rank() < op_.rule.top_k ? score : 0, choice);
    }
    return final_weight(op_.rule, score, chosen_total);
  }

 private:
  using Warp = gpu::WarpTeam;

  __device__ Routing rule() const { return Rules::of(op_.rule); }

  const RouteOp& op_;
  const float* logits_;
  float top_ = -INFINITY, total_ = 0;
};

// The router must have a row for it.
__device__ __forceinline__ float shared_gate_of(const RouteOp& op, const float2* halves) {
  const float2 gate = __ldcg(halves + op.experts);
  return sigmoid(gate.x + gate.y);
}

}  // namespace expertly::hopper
