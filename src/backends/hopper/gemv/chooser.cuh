// Top-k routing with route_token's results, by a whole thread block: a thread for each candidate counts the
// candidates ahead of its own. That takes quadratic time, so of many experts only a shortlist are candidates.
#pragma once

#include "backends/hopper/gemv/inputs.cuh"
#include "ops/route.h"

namespace expertly::hopper::gemv {

__device__ __forceinline__ void announce(Header& header, int choice, int id) {
  header.ids[choice] = id;
  cuda::ptx::mbarrier_arrive(&header.chosen);
}

// kMany allows more experts than there are threads, and makes the shortlist.
template <bool kMany>
class Chooser {
 public:
  // The constructor syncs the whole block, producers included. `up` must load() the logits once they exist.
  __device__ Chooser(const Params& params, SharedMemory memory)
      : op_(params.route),
        raw_logits_(reinterpret_cast<const float2*>(params.logits)),
        standings_(memory.at<uint64_t>(params.work)),
        logits_(reinterpret_cast<float*>(standings_ + (kMany ? expert_slots(op_.experts) : kThreads))),
        header_(memory.header()) {
    if (params.kind == Params::Kind::down) load();
    bool corrects = false;
    for_each_round([&](int i) {
      if (own(i) && op_.correction_bias) corrections_[i] = op_.correction_bias[expert(i)];
      if (own(i) && op_.logit_bias) biases_[i] = op_.logit_bias[expert(i)];
      if (kMany && raw_logits_ && place() >= 0 && expert(i) < expert_slots(op_.experts))
        standings_[expert(i)] = 0;
      corrects |= fabsf(corrections_[i]) > 0;
    });
    if (kMany && gpu::BlockTeam::rank() < 32) header_.best_keys[lane()] = header_.shortlisted = 0;
    corrected_ = __syncthreads_or(corrects) != 0;
  }

  __device__ void load() {
    for_each_round([&](int i) {
      if (own(i) && raw_logits_) halves_[i] = __ldcg(raw_logits_ + expert(i));
    });
  }

  __device__ __forceinline__ void choose() const {
    uint32_t keys[kRounds] = {};
    make_keys(keys);
    if constexpr (kMany) {
      const int candidates = shortlist(keys);
#pragma unroll 1
      for (int i = place(); i < candidates; i += kThreads) announce_if_chosen(standings_[i], candidates);
    } else {
      const uint64_t standing = standings_[place()] = candidate(keys[0], place());
      sync_consumers();
      if (own(0)) announce_if_chosen(standing, op_.experts);
    }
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
  static constexpr int kRounds = kMany ? ceil_div(Routing::kMaxExperts, kThreads) : 1;  // a thread's experts

  // Turns logits into scores, under the routing rule.
  struct Scorer {
    Routing::Scoring scoring;
    float top = -INFINITY, total = 0;

    __device__ float operator()(float logit) const { return score_of(scoring, logit, top, total); }
  };

  __device__ static int lane() { return gpu::WarpTeam::rank(); }
  // The last warps have the least of the token to stage, so they come first. A producer's place is negative.
  __device__ static int place() { return kThreads - 1 - gpu::BlockTeam::rank(); }
  __device__ static int expert(int round) { return round * kThreads + place(); }
  __device__ bool own(int round) const { return place() >= 0 && expert(round) < op_.experts; }

  template <class Body>
  __device__ __forceinline__ void for_each_round(const Body& body) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round * kThreads >= op_.experts) break;
      body(round);
    }
  }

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

  // Stores the logits, and gives this thread's experts their sort keys, which are above 0.
  __device__ __forceinline__ void make_keys(uint32_t (&keys)[kRounds]) const {
    float values[kRounds] = {};
    for_each_round([&](int i) {
      values[i] = capped(op_.rule, halves_[i].x + halves_[i].y + biases_[i]);
      if (i == 0 || own(i)) logits_[expert(i)] = values[i];
    });
    if (corrected_) {
      sync_consumers();
      const Scorer score = scorer();
      for_each_round([&](int i) { values[i] = score(values[i]) + corrections_[i]; });
    }
    for_each_round([&](int i) { keys[i] = own(i) ? sort_key(values[i]) : 0; });
  }

  // Lists the experts that may be among the top k, in any order, and returns their number. The lanes' best
  // keys belong to 32 different experts, so no chosen expert's key is below the k-th greatest of them.
  __device__ __forceinline__ int shortlist(const uint32_t (&keys)[kRounds]) const {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = ::max(best, key);
    atomicMax(&header_.best_keys[lane()], best);
    sync_consumers();
    best = header_.best_keys[lane()];
    int ahead = 0;
#pragma unroll
    for (const uint32_t other : header_.best_keys) ahead += int{other > best};
    const uint32_t floor = __reduce_min_sync(gpu::kAllLanes, ahead < op_.rule.top_k ? best : UINT32_MAX);
    for_each_round([&](int i) {
      if (keys[i] >= floor) standings_[atomicAdd(&header_.shortlisted, 1)] = candidate(keys[i], expert(i));
    });
    sync_consumers();
    return header_.shortlisted;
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
  float2 halves_[kRounds] = {};
  float corrections_[kRounds] = {}, biases_[kRounds] = {};
  bool corrected_;
};

}  // namespace expertly::hopper::gemv
