// The end of `down`: the weighted sum of the chosen experts' outputs, in the router's order.
#pragma once

#include <cuda/atomic>

#include "backends/hopper/gemv/block.cuh"

namespace expertly::hopper::gemv {

// A thread for each output of the block's strips. routed(choice, strip, row) is an expert's output, and may
// be asked for any choice below kMost. shared(strip, row) is the shared expert's, if this launch has made it.
template <int kMost, class Routed, class Shared>
__device__ __forceinline__ void sum_choices(const Params& params, const Header& header, const Routed& routed,
                                            const Shared& shared) {
  const ExpertsOp& op = params.experts;
  const int strips = small_quotient(params.problems[0].strips, params.problems[0].choices);
  const int strip = gpu::BlockTeam::rank() / 16;
  const int row = gpu::BlockTeam::rank() % 16;
  const int output = (static_cast<int>(blockIdx.x) * strips + strip) * 16 + row;
  if (strip >= strips || output >= op.down.rows) return;
  float shared_value = 0;
  if (op.shared)
    shared_value = params.problems[1].strips > 0 ? shared(strip, row) : static_cast<float>(op.shared[output]);
  constexpr int kAtOnce = min(kMost, 16);  // loads in flight
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < (kMost > kAtOnce ? op.top_k : kMost); first += kAtOnce) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = routed(first + i, strip, row);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int choice = first + i;
      const float added = fmaf(header.weights[choice], values[i], sum);
      const bool in_range = static_cast<unsigned>(header.ids[choice]) < static_cast<unsigned>(op.up.experts);
      sum = choice < op.top_k && in_range ? added : sum;
    }
  }
  if (op.shared) sum = fmaf(op.shared_gate ? header.shared_gate : 1, shared_value, sum);
  reinterpret_cast<__nv_bfloat16*>(op.y)[output] = __float2bfloat16(sum);
}

__device__ __forceinline__ void sum_in_block(const Params& params, const Header& header) {
  const int top_k = params.experts.top_k;
  sum_choices<kMaxChoices>(
      params, header,
      [&](int choice, int strip, int row) {
        return header.outputs[strip * top_k + ::min(choice, top_k - 1)][row];
      },
      [&](int strip, int row) { return header.outputs[params.problems[1].first_warp + strip][row]; });
}

// A spread `up` does this for the `down` that follows it.
__device__ __forceinline__ void reset_arrivals(const Params& params) {
  if (blockIdx.x > 0 || blockIdx.y > 0) return;
#pragma unroll 1
  for (int i = gpu::BlockTeam::rank(); 16 * i < params.experts.down.rows; i += kThreads)
    params.arrivals[i] = 0;
}

// The last block of a column to arrive here sums for all of them, so none waits for another.
__device__ __forceinline__ void sum_over_blocks(const Params& params, Header& header) {
  const Problem& routed = params.problems[0];
  const int width = params.experts.down.rows;
  const int first_output = static_cast<int>(blockIdx.x) * routed.strips * 16;
  if (first_output >= width) return;
  if (gpu::BlockTeam::rank() == 0) {
    cuda::atomic_ref<int, cuda::thread_scope_device> arrivals(params.arrivals[blockIdx.x]);
    header.sums = arrivals.fetch_add(1, cuda::memory_order_acq_rel) == params.grid_rows - 1;
  }
  sync_consumers();
  if (!header.sums) return;
  const auto* outputs = static_cast<const uint16_t*>(routed.gemm.y.data) + first_output;
  const int top_k = params.experts.top_k;
  const auto load = [&](int choice, int strip, int row) {
    const uint16_t bits = __ldcg(outputs + ::min(choice, params.grid_rows - 1) * width + 16 * strip + row);
    return __bfloat162float(__ushort_as_bfloat16(bits));
  };
  sum_choices<Routing::kMaxTopK>(params, header, load,
                                 [&](int strip, int row) { return load(top_k, strip, row); });
}

}  // namespace expertly::hopper::gemv
