// One kernel for every kind of launch and every format, so that its code stays in the instruction cache from
// one launch to the next. params.h has the idea.
#include "backends/cuda/launch.cuh"
#include "backends/hopper/gemv/chooser.cuh"
#include "backends/hopper/gemv/producer.cuh"
#include "backends/hopper/gemv/strip.cuh"
#include "backends/hopper/gemv/sum.cuh"
#include "backends/hopper/tensor_maps.h"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::gemv {
namespace {

using Kind = Params::Kind;

// Brings the inputs of this block's problems to shared memory. `normed`, if given, replaces x.
__device__ __forceinline__ void stage_problems(const Params& params, SharedMemory memory,
                                               const bf16* normed = nullptr) {
  const int thread = gpu::BlockTeam::rank();
#pragma unroll 1
  for (int i = 0; i < 2 && params.problems[i].strips > 0; ++i) {
    const Problem& problem = params.problems[i];
    const bf16* x = static_cast<const bf16*>(problem.gemm.x.data);
    // The second problem starts from the last warp, as the first warps may have had a round more.
    stage_inputs(problem, normed ? normed : x, memory,
                 i ? kThreads - 32 * (thread / 32 + 1) + thread % 32 : thread);
  }
}

__device__ __forceinline__ void prepare_dense(const Params& params, SharedMemory memory, Strip& strip) {
  const int thread = gpu::BlockTeam::rank();
  gpu::Floats gains{};
  if (8 * thread < params.norm.width)
    gains = reinterpret_cast<const gpu::Floats*>(params.norm.weight)[thread];
  strip.fetch_scales();
  gpu::grid_dependency_wait();
  const Problem& problem = params.problems[0];
  bf16* normed = nullptr;
  if (params.norm.weight) {
    const bool fp8 = is_fp8(problem.gemm.weights.format);
    normed = memory.at<bf16>(fp8 ? params.work : problem.inputs);
    normalize_into(params.norm, gains, memory.header(), normed, problem.padded_cols);
    if (!fp8) return;
    sync_consumers();
  }
  stage_problems(params, memory, normed);
}

// `up` lets `down` launch only when the router has finished, so `down` chooses its experts without waiting
// for `up`.
__device__ __forceinline__ void prepare_routed(const Params& params, SharedMemory memory, Chooser& chooser,
                                               Strip& strip) {
  const int thread = gpu::BlockTeam::rank();
  const ExpertsOp& op = params.experts;
  Header& header = memory.header();
  const bool up = params.kind == Kind::up;
  if (up) {
    gpu::grid_dependency_wait();
    gpu::launch_dependents();
  }
  int given = 0;
  if (up) chooser.load();
  if (!params.logits && thread < op.top_k) given = __ldcg(op.ids + thread);
  if (up) stage_problems(params, memory);
  if (params.logits) {
    chooser.choose();
  } else if (thread < op.top_k) {
    announce(header, thread, given);
  }
  barrier(header.chosen).wait(0);
  strip.fetch_scales();
  if (up) return;

  if (params.logits) {
    if (thread < 32) chooser.weigh(blockIdx.x == 0);
  } else if (thread < op.top_k) {
    header.weights[thread] = __ldcg(op.weights + thread);
  } else if (thread == kMaxChoices && op.shared_gate) {
    header.shared_gate = __ldcg(op.shared_gate);
  }
  gpu::grid_dependency_wait();
  stage_problems(params, memory);
}

__global__ void __launch_bounds__(kThreads + 32 * kGroups, 2)
    gemv_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const SharedMemory memory{bytes};
  Header& header = memory.header();
  const int thread = gpu::BlockTeam::rank();
  const int warp = uniform(thread / 32);
  const bool is_producer = warp >= 4 * kGroups;
  const int group = is_producer ? warp % 4 : warp / 4;
  const bool dense = params.kind == Kind::dense;
  const Problem& other = params.problems[1];
  const bool second =
      other.strips > 0 && group >= other.first_warp / 4 && static_cast<int>(blockIdx.x) >= other.first_block;
  const bool routed = !dense && !second;
  const Problem& problem = params.problems[second];

  // Set the barriers up. Chooser's constructor syncs the block, which publishes them.
  if (params.kind != Kind::up) gpu::launch_dependents();
  if (thread < 2 * kGroups * kMaxStages)
    memory.at<Barrier>(0)[thread].init(thread < kGroups * kMaxStages ? 1 : 4);
  if (thread == 0) {
    barrier(header.chosen).init(::max(params.experts.top_k, 1));
    header.staged = false;
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  Chooser chooser(params, memory);
  if (is_producer) return produce(problem, routed, params.kind == Kind::up, memory, group);

  // Stage the token, while the producers fetch weights. wgmma reads it through the async proxy, hence the
  // fence.
  Strip strip(problem, memory, warp);
  if (dense) {
    prepare_dense(params, memory, strip);
  } else {
    prepare_routed(params, memory, chooser, strip);
  }
  ptx::cp_async_wait_all();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  sync_consumers();
  *static_cast<volatile bool*>(&header.staged) = true;

  // Multiply, and store. `down` keeps its outputs in shared memory, for the sum over the
  // experts.
  const gpu::Gemm::Output& y = problem.gemm.y;
  const auto store = [&](int output, int row, float value) {
    const __nv_bfloat16 rounded = __float2bfloat16(value);
    if (params.kind == Kind::down) {
      header.outputs[warp][row] = __bfloat162float(rounded);
    } else if (y.dtype == DType::f32) {
      static_cast<float*>(y.data)[output] = value;
    } else {
      static_cast<__nv_bfloat16*>(y.data)[strip.choice() * y.stride + output] = rounded;
    }
  };
  strip.finish(store);
  if (params.kind != Kind::down) return;
  sync_consumers();
  sum_choices(params, header);
}

}  // namespace

void launch(const Params& planned, Stream stream) {
  Params params = planned;
  for (Problem& problem : params.problems) {
    if (problem.strips > 0) problem.map = map_half_strips(problem.gemm.weights, problem.blocks);
  }
  const size_t shared_bytes = params.leads ? kLeadingBytes : kFollowingBytes;
  gpu::launch(gemv_kernel, {dim3(params.blocks), kThreads + 32 * kGroups, shared_bytes, 1, true}, stream,
              params);
}

}  // namespace expertly::hopper::gemv
