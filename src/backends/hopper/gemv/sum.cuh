// The end of `down`: the weighted sum of the chosen experts' outputs, in the router's order.
#pragma once

#include "backends/cuda/norm.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/hopper/weigh.cuh"

namespace expertly::hopper::gemv {

// Returns the weight of choice i in lane i, once the experts are chosen. One block also publishes the
// router's results.
template <class Rules>
__device__ __forceinline__ float weigh(const Params& params, SharedMemory memory, int choice) {
  const RouteOp& op = params.route;
  const auto* halves = reinterpret_cast<const float2*>(params.logits);
  const bool has_gate = op.router.rows > op.experts && lane() == 0;
  const float gate = has_gate ? shared_gate_of(op, halves) : 0;
  const Weigher<Rules> weigher(op, halves, memory.at<float>(params.scratch));
  memory.chosen().wait(0);
  const int id = memory.header().ids[choice];
  const float weight = weigher(id);
  if (blockIdx.x == 0 && lane() < op.rule.top_k) {
    op.ids[lane()] = id;
    op.weights[lane()] = weight;
  }
  if (has_gate) {
    memory.header().shared_gate = gate;
    if (blockIdx.x == 0) *op.shared_gate = gate;
  }
  return weight;
}

// A thread for each of the block's outputs.
class ChoiceSum {
 public:
  __device__ ChoiceSum(const Params& params, SharedMemory memory)
      : op_(params.experts),
        memory_(memory),
        results_(memory.at<float>(params.outputs)),
        count_(params.block_outputs),
        first_output_(static_cast<int>(blockIdx.x) * count_) {}

  // All the consumers must call.
  template <class Rules>
  __device__ __forceinline__ void prepare(const Params& params, int warp) const {
#pragma unroll 1
    for (int i = thread(); i < count_ * kMaxChoices; i += kConsumers) results_[i] = 0;
    sync_consumers();
    if (warp != kWarps - 1) return;
    const int choice = ::min(lane(), op_.top_k - 1);
    Header& header = memory_.header();
    const bool gate_in_logits = params.logits && params.route.router.rows > params.route.experts;
    if (lane() == 0) header.shared_gate = op_.shared_gate && !gate_in_logits ? __ldcg(op_.shared_gate) : 1;
    const float weight = params.logits ? weigh<Rules>(params, memory_, choice) : given_weight(choice);
    if (lane() < kMaxChoices) header.weights[lane()] = lane() < op_.top_k && counts(choice) ? weight : 0;
  }

  // Once `up` has finished, if this launch does not run the shared expert.
  __device__ __forceinline__ void fetch_shared() const {
    if (!op_.shared || !has_output()) return;
    const uint32_t bits = __ldcg(reinterpret_cast<const uint16_t*>(op_.shared) + first_output_ + thread());
    results_[count_ * kMaxChoices + thread()] = __uint_as_float(bits << 16);
  }

  // Where this thread's result of a run goes.
  __device__ int place_of(const Run& run, bool routed) const {
    if (!routed) return count_ * kMaxChoices + run.output() - first_output_;
    return counts(run.choice) ? (run.output() - first_output_) * kMaxChoices + run.choice : kNowhere;
  }

  __device__ void leave(int place, float result) const {
    if (place != kNowhere) results_[place] = gpu::nearest_bf16(result);
  }

  __device__ __forceinline__ void store() const {
    if (!has_output()) return;
    const auto results = reinterpret_cast<const gpu::Floats*>(results_)[thread()];
    const auto weights = *reinterpret_cast<const gpu::Floats*>(memory_.header().weights);
    const float shared = results_[count_ * kMaxChoices + thread()];
    float sum = 0;
#pragma unroll
    for (int choice = 0; choice < kMaxChoices; ++choice)
      sum = fmaf(weights.at[choice], results.at[choice], sum);
    if (op_.shared) sum = fmaf(op_.shared_gate ? memory_.header().shared_gate : 1, shared, sum);
    reinterpret_cast<__nv_bfloat16*>(op_.y)[first_output_ + thread()] = __float2bfloat16(sum);
  }

 private:
  __device__ static int thread() { return gpu::BlockTeam::rank(); }
  __device__ bool has_output() const { return thread() < count_ && first_output_ + thread() < op_.down.rows; }
  __device__ float given_weight(int choice) const {
    const float weight = __ldcg(op_.weights + choice);
    memory_.chosen().wait(0);
    return weight;
  }
  __device__ bool counts(int choice) const {
    return static_cast<unsigned>(memory_.header().ids[choice]) < static_cast<unsigned>(op_.up.experts);
  }

  const ExpertsOp& op_;
  SharedMemory memory_;
  float* results_;  // for each output, of each choice; and then the shared expert's
  int count_, first_output_;
};

}  // namespace expertly::hopper::gemv
