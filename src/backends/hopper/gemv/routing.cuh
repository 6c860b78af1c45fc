// How the two launches learn the experts and their weights. `up`'s last block publishes them: the ids while
// `down` waits for them, and the weights before `up` ends.
#pragma once

#include "backends/hopper/choose.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::gemv {

constexpr int kUnknown = -1;  // an id that is yet to be published

// Each of these gives the id of choice i in lane i.

template <class Wake>
__device__ __forceinline__ int choose_ids(const Params& params, const float* logits, const Wake& wake) {
  int id = 0;
  choose(params.route, logits, 0, 1, wake, [&](int /*token*/, int own) { id = own; });
  return id;
}

// `down` starts only after the router has finished and all of `up`'s blocks are running, so the wait is
// short.
__device__ __forceinline__ int await_ids(const Params& params) {
  const int* own = params.experts.ids + ::min(lane(), params.experts.top_k - 1);
  for (uint32_t tries = 0;; ++tries) {
    const int id = ptx::load_past_l1(own);
    if (!params.logits || __all_sync(gpu::kAllLanes, id != kUnknown)) return id;
    if (tries == 1U << 24) __trap();  // an error is better than a hung GPU
  }
}

// Returns the choice of slot i in lane i. A slot keeps its guess if that was chosen, and the others take the
// rest in order.
__device__ __forceinline__ int match(int guess, int id, int top_k) {
  int choice = kUnknown;
#pragma unroll
  for (int i = 0; i < kMaxChoices; ++i) {
    if (__shfl_sync(gpu::kAllLanes, id, i) == guess && i < top_k && lane() < top_k) choice = i;
  }
  uint32_t rest = ~__reduce_or_sync(gpu::kAllLanes, choice == kUnknown ? 0 : 1U << choice);
  const int earlier = __popc(__ballot_sync(gpu::kAllLanes, choice == kUnknown) & (1U << lane()) - 1);
#pragma unroll
  for (int i = 0; i < kMaxChoices - 1; ++i) rest &= i < earlier ? rest - 1 : rest;
  return choice == kUnknown ? __ffs(static_cast<int>(rest)) - 1 : choice;
}

__device__ __forceinline__ bool publishes(const Params& params) {
  return params.logits && blockIdx.x == gridDim.x - 1;
}

__device__ __forceinline__ void publish_ids(const Params& params, int id) {
  if (publishes(params) && lane() < params.experts.top_k) __stcg(params.route.ids + lane(), id);
}

// A warp of every block of `up` calls this, which lets `down` launch.
__device__ __forceinline__ void release_down() {
  ptx::named_barrier_sync<32 * (kGroups + 1)>(GemvBarrier::guesses_read);  // a later router writes there
  gpu::grid_dependency_wait();
  gpu::launch_dependents();
}

// One warp gives them route_token's bits.
__device__ __forceinline__ void publish_weights(const Params& params, SharedMemory memory) {
  const RouteOp& op = params.route;
  const auto* halves = reinterpret_cast<const float2*>(params.logits);
  float* logits = memory.at<float>(params.scratch);
#pragma unroll 4
  for (int e = lane(); e < op.experts; e += 32)
    logits[e] = halves[e].x + halves[e].y + (op.logit_bias ? op.logit_bias[e] : 0);
  const float2 gate = halves[op.router.rows - 1];
  memory.chosen().wait(0);
  const Header& header = memory.header();

  float top = -INFINITY, total = 0;
#pragma unroll 1
  for (int e = lane(); e < op.experts; e += 32) top = fmaxf(top, logits[e] = capped(op.rule, logits[e]));
  __syncwarp();
  if (op.rule.scoring == Routing::Scoring::softmax) {
    top = gpu::WarpTeam::max(top);
    total = softmax_total(gpu::WarpTeam{}, op.experts, [&](int e) { return logits[e]; }, top);
  }
  const int slot = lane() < op.rule.top_k ? lane() : 0, choice = header.choices[slot];
  const float score = score_of(op.rule.scoring, logits[header.ids[slot]], top, total);
  float* scores = memory.header().weights;
  scores[choice] = score;
  __syncwarp();
  float chosen_total = 0;
#pragma unroll 1
  for (int i = 0; i < op.rule.top_k; ++i) chosen_total += scores[i];
  op.weights[choice] = final_weight(op.rule, score, chosen_total);
  if (op.router.rows > op.experts) *op.shared_gate = sigmoid(gate.x + gate.y);
}

}  // namespace expertly::hopper::gemv
