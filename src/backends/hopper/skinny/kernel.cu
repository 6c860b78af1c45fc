// One path serves every kind of launch, so that a layer's launches share their code. params.h has the idea.
#include "backends/hopper/skinny/bands.cuh"
#include "backends/hopper/skinny/consumer.cuh"
#include "backends/hopper/skinny/inputs.cuh"
#include "backends/hopper/skinny/producer.cuh"

namespace expertly::hopper::skinny {
namespace {

__device__ __forceinline__ void set_up_ring(const Problem& problem, SharedMemory memory) {
  const int thread = gpu::BlockTeam::rank();
  if (thread == kConsumers) ptx::prefetch_tensor_map(problem.map);
  // A warp sets its barriers up one after another, so all the warps share them.
  const int index = gpu::WarpTeam::rank() * (kThreads / 32) + thread / 32;
  const int stage = index / (kGroups + 1), which = index % (kGroups + 1);
  if (stage < problem.stages)
    memory.at<Barrier>(kHeaderAt)[which * kMaxStages + stage].init(which < kGroups ? 1 : 4);
  memory.progress() = Progress::waiting;
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

__device__ __forceinline__ void wake(SharedMemory memory) {
  gpu::grid_dependency_wait();
  memory.progress() = Progress::woken;
}

template <class Formats>
__device__ __forceinline__ void consume(const Problem& problem, SharedMemory memory, int warp) {
  Consumer<Formats> consumer(problem, memory, warp);
  for_each_segment(problem, memory, [&](const Segment& segment) {
    consumer.prepare(segment);
    const Inputs<Formats> inputs(problem, memory, segment);
    segment.is_first() ? wake(memory) : sync_consumers();
    inputs.fetch();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // wgmma reads the tokens
    sync_consumers();
    memory.progress() = Progress::staged;
    gpu::launch_dependents();
    consumer.multiply(segment);
  });
  wake(memory);  // else a grid with no work could finish before those ahead of it
}

// `up` lets `down` launch only after the router has finished, so `down` reads the routing without waiting. It
// first stages its tokens, as the start of `down` would slow that.
template <class Formats, int kExperts>
__global__ void __maxnreg__(64) skinny_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  const SharedMemory memory(bytes);
  const Problem& problem = params.problems[blockIdx.x >= params.problems[1].first_block];
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const bool awaits_routing = problem.routed && params.kind == Params::Kind::up;
  if (!awaits_routing) gpu::launch_dependents();
  set_up_ring(problem, memory);

  if (problem.routed) {
    const PairSort<kExperts> sort(params, memory);
    sort.list_bands([&] {
      if (awaits_routing) wake(memory);
    });
    if (warp != kProducerWarp) sort.list_rows();
  } else {
    list_dense_band(problem, memory);
  }
  if (warp != kProducerWarp) return consume<Formats>(problem, memory, warp);

  if (!awaits_routing) await_turn(params.turn, memory.progress());
  Producer producer(problem, memory);
  for_each_segment(problem, memory, [&](const Segment& segment) { producer.fetch(segment); });
  pass_turn(params.turn);
}

}  // namespace

void launch(const Params& planned, Stream stream) {
  Params params = planned;
  params.turn = Turn::next();
  for (Problem& problem : params.problems) {
    const Weights& weights = problem.gemm.weights;
    if (problem.blocks > 0)
      problem.map = map_weights(weights, kStripRows * problem.tile_strips, stage_blocks(weights.format));
  }
  const size_t shared_bytes = params.leads ? kLeadingBytes : kFollowingBytes;
  const auto& [first, second] = params.problems;
  const Format other = (second.blocks > 0 ? second : first).gemm.weights.format;
  with_variant(first.gemm.weights.format, other, params.route, [&]<class Formats, int kExperts> {
    gpu::launch(skinny_kernel<Formats, kExperts>, {dim3(params.blocks), kThreads, shared_bytes, 1, true},
                stream, params);
  });
}

}  // namespace expertly::hopper::skinny
