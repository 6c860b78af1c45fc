// The end of `down`: the weighted sum of the chosen experts' outputs, in the router's order.
#pragma once

#include "backends/hopper/gemv/block.cuh"

namespace expertly::hopper::gemv {

// A thread for each output of the block's strips.
__device__ __forceinline__ void sum_choices(const Params& params, const Header& header) {
  const ExpertsOp& op = params.experts;
  const int strips = small_quotient(params.problems[0].strips, op.top_k);
  const int strip = gpu::BlockTeam::rank() / 16;
  const int row = gpu::BlockTeam::rank() % 16;
  const int output = (static_cast<int>(blockIdx.x) * strips + strip) * 16 + row;
  if (strip >= strips || output >= op.down.rows) return;
  const Problem& shared = params.problems[1];
  float shared_value = 0;
  if (op.shared)
    shared_value = shared.strips > 0 ? header.outputs[shared.first_warp + strip][row]
                                     : static_cast<float>(op.shared[output]);
  float sum = 0;
#pragma unroll
  for (int choice = 0; choice < kMaxChoices; ++choice) {
    const float value = header.outputs[strip * op.top_k + ::min(choice, op.top_k - 1)][row];
    const float added = fmaf(header.weights[choice], value, sum);
    const bool in_range = static_cast<unsigned>(header.ids[choice]) < static_cast<unsigned>(op.up.experts);
    sum = choice < op.top_k && in_range ? added : sum;
  }
  if (op.shared) sum = fmaf(op.shared_gate ? header.shared_gate : 1, shared_value, sum);
  reinterpret_cast<__nv_bfloat16*>(op.y)[output] = __float2bfloat16(sum);
}

}  // namespace expertly::hopper::gemv
