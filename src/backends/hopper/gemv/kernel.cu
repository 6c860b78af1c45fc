// One kernel serves both launches, so that they share their code. params.h has the idea.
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

// Each problem's warpgroups stage its tokens, and wait for no others.
template <class Formats>
__device__ __forceinline__ void stage_tokens(const Problem& problem, bool routed, SharedMemory memory,
                                             int warp) {
  const StagedTokens<> tokens{memory, problem.tokens};
  const int own = routed ? warp : kWarps - 1 - warp;
  const auto wake = [] { gpu::grid_dependency_wait(); };
  if (Formats::is_fp8(problem.gemm.weights.format)) {
    tokens.fetch<Staged::bf16_to_fp8>(problem.gemm, 0, problem.input_rows, own, problem.group_threads, wake);
  } else {
    tokens.fetch<Staged::bf16>(problem.gemm, 0, problem.input_rows, own, problem.group_threads, wake);
  }
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // wgmma reads them
  // With an id that is known only at run time, ptxas would reserve all 16 barriers.
  if (routed) ptx::named_barrier_sync_among(GemvBarrier::routed_tokens, problem.group_threads);
  if (!routed) ptx::named_barrier_sync_among(GemvBarrier::shared_tokens, problem.group_threads);
  memory.progress() = Progress::staged;
}

// Where `up` stores this thread's result of a run.
__device__ __forceinline__ int place_in_y(const Problem& problem, const Run& run) {
  return run.part == 0 ? run.choice * static_cast<int>(problem.gemm.y.stride) + run.output() : kNowhere;
}

template <class Rules>
__device__ __forceinline__ void store_activated(const gpu::Gemm& gemm, const int (&places)[2],
                                                float (&results)[2]) {
  with_activation(Rules::of(gemm.activation),
                  [&](const auto& activate) { activate_pair(activate, results[0], results[1]); });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ptx::store_if(places[half] != kNowhere, static_cast<uint16_t*>(gemm.y.data) + places[half],
                  __bfloat16_as_ushort(__float2bfloat16(results[half])));
  }
}

template <class Formats, class Rules>
__device__ __forceinline__ void consume(const Params& params, const Problem& problem, SharedMemory memory,
                                        int warp) {
  const bool down = params.kind == Params::Kind::down, routed = &problem == params.problems;
  Strip<Formats> strip(problem, memory, warp);
  const ChoiceSum sum(params, memory);
  if (down) sum.prepare<Rules>(params, warp);
  const bool works = strip.group_works();
  if (down && routed) memory.chosen().wait(0);
  int places[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Run& run = strip.run(half);
    places[half] = ptx::opaque(!strip.has_output(run) ? kNowhere
                               : down                 ? sum.place_of(run, routed)
                                                      : place_in_y(problem, run));
  }
  // Only the routed `up` has its token before it knows its weights. The loop spares a copy of the code, but
  // MXFP4 has no registers for it.
  const bool token_first = !down && routed;
#pragma unroll Formats::has(Format::mxfp4) ? 2 : 1
  for (int step = 0; step < 2; ++step) {
    if (step == (token_first ? 1 : 0)) {
      if (token_first) memory.chosen().wait(0);
      strip.fetch_scales();
    }
    if (step == 0) stage_tokens<Formats>(problem, routed, memory, warp);
  }
  if (down && params.problems[1].runs == 0) sum.fetch_shared();

  float results[2] = {};
  if (works) strip.multiply(results);
  if (!down) return store_activated<Rules>(problem.gemm, places, results);
#pragma unroll
  for (int half = 0; half < 2; ++half) sum.leave(places[half], results[half]);
  sync_consumers();
  sum.store();
}

template <class Formats, int kExperts, class Rules>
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
  if (warp >= kWarps) return produce<kExperts, Rules>(params, problem, memory, group);
  consume<Formats, Rules>(params, problem, memory, warp);
}

}  // namespace

void launch(const Params& planned, Stream stream) {
  Params params = planned;
  if (params.takes_turns) params.turn = Turn::next();
  for (Problem& problem : params.problems) {
    if (problem.runs > 0) problem.map = map_half_strips(problem.gemm.weights, problem.column_blocks);
  }
  const size_t shared_bytes = params.kind == Params::Kind::up ? kLeadingBytes : kFollowingBytes;
  const auto& [first, second] = params.problems;
  const Format other = (second.runs > 0 ? second : first).gemm.weights.format;
  with_variant<FormatSet<Format::nvfp4>>(
      first.gemm.weights.format, other, params.route, [&]<class Formats, int kExperts> {
        const auto launch_with = [&]<class Rules> {
          gpu::launch(gemv_kernel<Formats, kExperts, Rules>,
                      {dim3(params.blocks), kThreads, shared_bytes, 1, true}, stream, params);
        };
        // `down` has no activation. It names that of `up`, so that both usually have one variant's code.
        with_rules(launch_with, params.route.rule, params.experts.activation, second.gemm.activation);
      });
}

}  // namespace expertly::hopper::gemv
