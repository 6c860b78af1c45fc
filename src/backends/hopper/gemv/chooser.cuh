// Top-k routing with route_token's results, by a whole thread block: a thread for each expert counts the
// experts ahead of its own.
#pragma once

#include "backends/hopper/gemv/inputs.cuh"
#include "ops/route.h"

namespace expertly::hopper::gemv {

__device__ __forceinline__ void announce(Header& header, int choice, int id) {
  header.ids[choice] = id;
  cuda::ptx::mbarrier_arrive(&header.chosen);
}

class Chooser {
 public:
  // The constructor syncs the whole block, producers included. `up` must load() the logits once they exist.
  __device__ Chooser(const Params& params, SharedMemory memory)
      : op_(params.route),
        raw_logits_(reinterpret_cast<const float2*>(params.logits)),
        standings_(memory.at<uint64_t>(params.work)),
        logits_(reinterpret_cast<float*>(standings_ + kMaxExperts)),
        header_(memory.header()) {
    if (params.kind == Params::Kind::down) load();
    if (own() && op_.correction_bias) correction_ = op_.correction_bias[expert()];
    if (own() && op_.logit_bias) bias_ = op_.logit_bias[expert()];
    corrected_ = __syncthreads_or(fabsf(correction_) > 0) != 0;
  }

  __device__ void load() {
    if (own() && raw_logits_) halves_ = __ldcg(raw_logits_ + expert());
  }

  __device__ __forceinline__ void choose() const {
    const float logit = logits_[expert()] = capped(op_.rule, halves_.x + halves_.y + bias_);
    float key = logit;
    if (corrected_) {
      sync_consumers();
      key = score(logit) + correction_;
    }
    const uint64_t standing = standings_[expert()] = own() ? candidate(sort_key(key), expert()) : 0;
    sync_consumers();
    if (!own()) return;
    int ahead = 0;
#pragma unroll 1
    for (int first = 0; first < op_.experts; first += 32) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const ulonglong2 others = *reinterpret_cast<const ulonglong2*>(standings_ + first + i);
        ahead += int{others.x > standing} + int{others.y > standing};
      }
    }
    if (ahead < op_.rule.top_k) announce(header_, ahead, expert());
  }

  // One warp works out the chosen experts' weights, once the ids are known. One block also publishes the
  // router's results.
  __device__ __forceinline__ void weigh(bool publishes) const {
    const int id = header_.ids[::min(lane(), op_.rule.top_k - 1)];
    const float own_score = score(logits_[id]);
    float total = 0;
#pragma unroll 1
    for (int choice = 0; choice < op_.rule.top_k; ++choice)
      total += __shfl_sync(gpu::kAllLanes, own_score, choice);
    if (lane() < op_.rule.top_k) {
      const float weight = header_.weights[lane()] = final_weight(op_.rule, own_score, total);
      if (publishes) op_.ids[lane()] = id;
      if (publishes) op_.weights[lane()] = weight;
    }
    if (op_.router.rows == op_.experts || lane() != kMaxTopK) return;
    const float2 halves = __ldcg(raw_logits_ + op_.experts);
    const float gate = header_.weights[kMaxTopK] = sigmoid(halves.x + halves.y);
    if (publishes) *op_.shared_gate = gate;
  }

 private:
  __device__ static int lane() { return gpu::WarpTeam::rank(); }
  // The last warps have the least of the token to stage.
  __device__ static int expert() { return kThreads - 1 - gpu::BlockTeam::rank(); }
  __device__ bool own() const { return expert() >= 0 && expert() < op_.experts; }

  // A logit's score under the routing rule. The whole warp must call, as a softmax sums across its lanes.
  __device__ __forceinline__ float score(float logit) const {
    float top = -INFINITY;
    float total = 0;
    if (op_.rule.scoring == Routing::Scoring::softmax) {
#pragma unroll 1
      for (int e = lane(); e < op_.experts; e += 32) top = fmaxf(top, logits_[e]);
      top = gpu::WarpTeam::max(top);
      total = softmax_total(gpu::WarpTeam{}, op_.experts, [&](int e) { return logits_[e]; }, top);
    }
    return score_of(op_.rule.scoring, logit, top, total);
  }

  const RouteOp& op_;
  const float2* raw_logits_;
  uint64_t* standings_;
  float* logits_;
  Header& header_;
  float2 halves_{};
  float correction_ = 0, bias_ = 0;
  bool corrected_;
};

}  // namespace expertly::hopper::gemv
