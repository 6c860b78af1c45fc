// Top-k routing with route_token's results, by a whole thread block: a thread for each candidate counts the
// candidates ahead of its own. That takes quadratic time, so only a shortlist are candidates.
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
    if (raw_logits_ && expert() >= 0) standings_[expert()] = 0;
    if (gpu::BlockTeam::rank() < 32) header_.best_keys[lane()] = header_.shortlisted = 0;
    corrected_ = __syncthreads_or(fabsf(correction_) > 0) != 0;
  }

  __device__ void load() {
    if (own() && raw_logits_) halves_ = __ldcg(raw_logits_ + expert());
  }

  __device__ __forceinline__ void choose() const {
    float value = logits_[expert()] = capped(op_.rule, halves_.x + halves_.y + bias_);
    if (corrected_) {
      sync_consumers();
      value = scorer()(value) + correction_;
    }
    const uint32_t key = own() ? sort_key(value) : 0;
    const uint64_t standing = candidate(key, expert());
    const bool listed = key >= floor_of(key);
    if (listed) standings_[atomicAdd(&header_.shortlisted, 1)] = standing;
    sync_consumers();
    if (listed) announce_if_chosen(standing, header_.shortlisted);
  }

  // One warp works out the chosen experts' weights, once the ids are known. One block also publishes the
  // router's results.
  __device__ __forceinline__ void weigh(bool publishes) const {
    const int id = header_.ids[::min(lane(), op_.rule.top_k - 1)];
    const float own_score = scorer()(logits_[id]);
    float total = 0;
#pragma unroll 1
    for (int choice = 0; choice < op_.rule.top_k; ++choice)
      total += __shfl_sync(gpu::kAllLanes, own_score, choice);
    if (lane() < op_.rule.top_k) {
      const float weight = header_.weights[lane()] = final_weight(op_.rule, own_score, total);
      if (publishes) op_.ids[lane()] = id;
      if (publishes) op_.weights[lane()] = weight;
    }
    if (op_.router.rows == op_.experts || lane() != 0) return;
    const float2 halves = __ldcg(raw_logits_ + op_.experts);
    const float gate = header_.shared_gate = sigmoid(halves.x + halves.y);
    if (publishes) *op_.shared_gate = gate;
  }

 private:
  // Turns logits into scores, under the routing rule.
  struct Scorer {
    Routing::Scoring scoring;
    float top = -INFINITY, total = 0;

    __device__ float operator()(float logit) const { return score_of(scoring, logit, top, total); }
  };

  __device__ static int lane() { return gpu::WarpTeam::rank(); }
  // The last warps have the least of the token to stage, so they come first. A producer's expert is negative.
  __device__ static int expert() { return kThreads - 1 - gpu::BlockTeam::rank(); }
  __device__ bool own() const { return expert() >= 0 && expert() < op_.experts; }

  // The whole warp must call, as a softmax sums across its lanes.
  __device__ __forceinline__ Scorer scorer() const {
    Scorer result{op_.rule.scoring};
    if (result.scoring == Routing::Scoring::softmax) {
#pragma unroll 1
      for (int e = lane(); e < op_.experts; e += 32) result.top = fmaxf(result.top, logits_[e]);
      result.top = gpu::WarpTeam::max(result.top);
      result.total =
          softmax_total(gpu::WarpTeam{}, op_.experts, [&](int e) { return logits_[e]; }, result.top);
    }
    return result;
  }

  // A key that no chosen expert's is below: the k-th greatest of the lanes' best keys, which belong to 32
  // different experts.
  __device__ __forceinline__ uint32_t floor_of(uint32_t key) const {
    atomicMax(&header_.best_keys[lane()], key);
    sync_consumers();
    const uint32_t best = header_.best_keys[lane()];
    int ahead = 0;
#pragma unroll
    for (const uint32_t other : header_.best_keys) ahead += int{other > best};
    return __reduce_min_sync(gpu::kAllLanes, ahead < op_.rule.top_k ? best : UINT32_MAX);
  }

  __device__ __forceinline__ void announce_if_chosen(uint64_t standing, int candidates) const {
    int ahead = 0;
#pragma unroll 1
    for (int first = 0; first < candidates; first += 32) {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const ulonglong2 others = *reinterpret_cast<const ulonglong2*>(standings_ + first + i);
        ahead += int{others.x > standing} + int{others.y > standing};
      }
    }
    if (ahead < op_.rule.top_k) announce(header_, ahead, index_of(standing));
  }

  const RouteOp& op_;
  const float2* raw_logits_;
  uint64_t* standings_;  // the candidates, and then keys of 0
  float* logits_;
  Header& header_;
  float2 halves_{};
  float correction_ = 0, bias_ = 0;
  bool corrected_;
};

}  // namespace expertly::hopper::gemv
