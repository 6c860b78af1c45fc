// One kernel for both launches and every format, so that its code stays in the instruction cache from one
// launch to the next. params.h has the idea.
#include "backends/hopper/gemv/producer.cuh"
#include "backends/hopper/gemv/strip.cuh"
#include "backends/hopper/gemv/sum.cuh"
#include "backends/hopper/staging.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper::gemv {
namespace {

// A warp sets its barriers up one after another, so all the consumers share them.
__device__ __forceinline__ void set_up(SharedMemory memory, int warp) {
  constexpr int kEach = kGroups * kMaxStages;
  if (warp == kWarps) {
    if (lane() == 0) memory.chosen().init(1);
    memory.progress() = Progress::waiting;
  } else if (const int index = lane() * kWarps + warp; warp < kWarps && index < kEach) {
    memory.full(0, index).init(1);
    memory.empty(0, index).init(4);
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
}

__device__ __forceinline__ void fetch_tokens(const Problem& problem, SharedMemory memory, int warp) {
  using Kind = StagedTokens::Kind;
  const StagedTokens tokens{memory, problem.tokens};
  const auto wake = [] { gpu::grid_dependency_wait(); };
  if (is_fp8(problem.gemm.weights.format)) {
    tokens.fetch<Kind::bf16_to_fp8, kConsumers>(problem.gemm, 0, problem.input_rows, warp, wake);
  } else {
    tokens.fetch<Kind::bf16, kConsumers>(problem.gemm, 0, problem.input_rows, warp, wake);
  }
}

__device__ __forceinline__ void share_tokens(SharedMemory memory) {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // wgmma reads them
  sync_consumers();
  memory.progress() = Progress::staged;
}

__device__ __forceinline__ void store_activated(const Problem& problem, const Strip& strip, int warp,
                                                float (&results)[2]) {
  const gpu::Gemm& gemm = problem.gemm;
  with_activation(gemm.activation,
                  [&](const auto& activate) { activate_pair(activate, results[0], results[1]); });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Run run(problem, warp, half);
    const uint32_t at = run.choice * static_cast<uint32_t>(gemm.y.stride) + run.output();
    ptx::store_if(strip.has_output(run) && run.part == 0, static_cast<uint16_t*>(gemm.y.data) + at,
                  __bfloat16_as_ushort(__float2bfloat16(results[half])));
  }
}

// `up` has its token before it knows the experts, and `down` the other way round.
__device__ __forceinline__ void consume(const Params& params, const Problem& problem, SharedMemory memory,
                                        int warp) {
  const bool down = params.kind == Params::Kind::down;
  Strip strip(problem, memory, warp);
  ChoiceSum sum(params, memory);
  int places[2] = {};
  if (down) {
    sum.prepare(params, warp);
    strip.fetch_scales();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Run run(problem, warp, half);
      places[half] = strip.has_output(run) ? sum.place_of(run) : ChoiceSum::kNowhere;
    }
  }
  // The last warps have the least of the first problem's token, so they begin the second's.
#pragma unroll 1
  for (int i = 0; i < 2 && params.problems[i].runs > 0; ++i)
    fetch_tokens(params.problems[i], memory, i ? kWarps - 1 - warp : warp);
  share_tokens(memory);
  if (down) {
    sum.fetch_shared();
  } else {
    if (!strip.group_works()) return;
    if (&problem == params.problems) memory.chosen().wait(0);
    strip.fetch_scales();
  }

  float results[2] = {};
  if (strip.group_works()) strip.multiply(results);
  if (!down) return store_activated(problem, strip, warp, results);
#pragma unroll
  for (int half = 0; half < 2; ++half) sum.leave(places[half], results[half]);
  sync_consumers();
  sum.store();
}

__global__ void __maxnreg__(64) gemv_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const SharedMemory memory(bytes);
  const bool down = params.kind == Params::Kind::down;
  if (down) gpu::launch_dependents();
  const int warp = uniform(gpu::BlockTeam::rank() / 32);
  const int group = warp >= kWarps ? warp - kWarps : warp / 4;
  const Problem& other = params.problems[1];
  const bool second = other.runs > 0 && group >= other.first_warp / 4;
  const Problem& problem = params.problems[second];
  set_up(memory, warp);
  if (warp >= kWarps) return produce(params, problem, memory, group);
  consume(params, problem, memory, warp);
}

}  // namespace

void launch(const Params& planned, Stream stream) {
  Params params = planned;
  if (params.takes_turns) params.turn = Turn::next();
  for (Problem& problem : params.problems) {
    if (problem.runs > 0) problem.map = map_half_strips(problem.gemm.weights, problem.column_blocks);
  }
  const size_t shared_bytes = params.kind == Params::Kind::up ? kLeadingBytes : kFollowingBytes;
  gpu::launch(gemv_kernel, {dim3(params.blocks), kThreads, shared_bytes, 1, true}, stream, params);
}

}  // namespace expertly::hopper::gemv
