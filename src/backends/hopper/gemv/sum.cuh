// The end of `down`: the weighted sum of the chosen experts' outputs, in the router's order.
#pragma once

#include "backends/cuda/norm.cuh"
#include "backends/hopper/gemv/block.cuh"

namespace expertly::hopper::gemv {

// A thread for each of the block's outputs. In `down`, each choice has the slot of its own number.
class ChoiceSum {
 public:
  // The consumers must sync before any leaves a result.
  __device__ ChoiceSum(const Params& params, SharedMemory memory)
      : op_(params.experts),
        header_(memory.header()),
        results_(memory.at<float>(params.scratch)),
        count_(8 * params.problems[0].choices.quotient(params.problems[0].runs)),
        first_output_(static_cast<int>(blockIdx.x) * count_) {
#pragma unroll 1
    for (int i = thread(); i < count_ * kMaxChoices; i += kConsumers) results_[i] = 0;
  }

  // Where this thread's result of a run goes.
  static constexpr int kNowhere = -1;
  __device__ int place_of(const Run& run) const {
    return counts(run.slot) ? (run.output() - first_output_) * kMaxChoices + run.slot : kNowhere;
  }

  // Starts to load what `up` has written. The block's last threads take the weights and the shared expert's
  // gate.
  __device__ __forceinline__ void fetch() {
    const int choice = kConsumers - 1 - thread();
    const bool weighs = choice < op_.top_k && counts(choice),
               gates = choice == kMaxChoices && op_.shared_gate;
    factor_ = choice == kMaxChoices ? 1 : 0;
    ptx::load_past_l1_if(weighs || gates, gates ? op_.shared_gate : op_.weights + choice, factor_);
    if (op_.shared && has_output())
      shared_ = __ldcg(reinterpret_cast<const uint16_t*>(op_.shared) + first_output_ + thread());
  }

  __device__ void leave(int place, float result) const {
    if (place != kNowhere) results_[place] = __bfloat162float(__float2bfloat16(result));
  }

  // All the consumers must call.
  __device__ __forceinline__ void store() const {
    if (const int choice = kConsumers - 1 - thread(); choice <= kMaxChoices)
      header_.weights[choice] = factor_;
    sync_consumers();
    if (!has_output()) return;
    const auto results = reinterpret_cast<const gpu::Floats*>(results_)[thread()];
    const auto weights = *reinterpret_cast<const gpu::Floats*>(header_.weights);
    float sum = 0;
#pragma unroll
    for (int choice = 0; choice < kMaxChoices; ++choice)
      sum = fmaf(weights.at[choice], results.at[choice], sum);
    if (op_.shared) sum = fmaf(header_.weights[kMaxChoices], __uint_as_float(shared_ << 16), sum);
    reinterpret_cast<__nv_bfloat16*>(op_.y)[first_output_ + thread()] = __float2bfloat16(sum);
  }

 private:
  __device__ static int thread() { return gpu::BlockTeam::rank(); }
  __device__ bool has_output() const { return thread() < count_ && first_output_ + thread() < op_.down.rows; }
  __device__ bool counts(int choice) const {
    return static_cast<unsigned>(header_.ids[choice]) < static_cast<unsigned>(op_.up.experts);
  }

  const ExpertsOp& op_;
  Header& header_;
  float* results_;  // for each output, of each choice
  int count_, first_output_;
  float factor_ = 0;
  uint32_t shared_ = 0;  // the bits of the shared expert's output
};

}  // namespace expertly::hopper::gemv
