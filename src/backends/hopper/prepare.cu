#include "backends/hopper/prepare.h"

#include "backends/cuda/dispatch.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/hopper/choose.cuh"
#include "backends/hopper/weigh.cuh"

namespace expertly::hopper {
namespace {

constexpr int kThreads = 64;

// The ids of the kernel's named barriers.
enum class PrepareBarrier : uint8_t { chosen = 1 };

// One warp chooses, while the other gets ready to weigh.
template <int kExperts, class Rules>
__device__ __forceinline__ void route(const RouteOp& op, const float* all_logits, int token) {
  __shared__ float logits[kExperts];
  __shared__ int ids[32];
  const int lane = gpu::WarpTeam::rank();
  const auto* halves = reinterpret_cast<const float2*>(all_logits) + int64_t{token} * op.router.rows;
  if (threadIdx.x < 32) {
    Chooser<kExperts, Rules> chooser(op);
    gpu::grid_dependency_wait();
    ids[lane] = chooser.choose(halves);
    return ptx::named_barrier_arrive<kThreads>(PrepareBarrier::chosen);
  }
  gpu::grid_dependency_wait();
  const Weigher<Rules> weigh(op, halves, logits);
  if (op.router.rows > op.experts && lane == 0) op.shared_gate[token] = shared_gate_of(op, halves);
  ptx::named_barrier_sync<kThreads>(PrepareBarrier::chosen);
  const float weight = weigh(ids[lane]);
  if (lane >= op.rule.top_k) return;
  op.ids[token * op.rule.top_k + lane] = ids[lane];
  op.weights[token * op.rule.top_k + lane] = weight;
}

// The blocks route a token each, then quantise, and the last one clears. Where they need only 32
// registers, a block of the experts can start beside them.
template <int kExperts, class Rules>
__global__ void __maxnreg__(kExperts <= (std::is_same_v<Rules, AnyRules> ? 128 : 256) ? 32 : 64)
    prepare_kernel(const __grid_constant__ PrepareOp op) {
  gpu::launch_dependents();
  const int block = static_cast<int>(blockIdx.x);
  if (block < op.route.tokens) return route<kExperts, Rules>(op.route, op.logits, block);
  gpu::grid_dependency_wait();
  if (blockIdx.x + 1 < gridDim.x)
    return gpu::quantize_share(gpu::BlockTeam{}, op.quantize, block - op.route.tokens);
  for (int i = gpu::BlockTeam::rank(); i < op.counter_count; i += kThreads) op.counters[i] = 0;
}

}  // namespace

void prepare_experts(const PrepareOp& op, Stream stream) {
  const int64_t blocks = op.route.tokens + ceil_div(op.quantize.groups(), kThreads / gpu::kQuantizeLanes) + 1;
  with_chooser(op.route, [&]<int kExperts> {
    const auto launch_with = [&]<class Rules> {
      gpu::launch(prepare_kernel<kExperts, Rules>, {dim3(blocks), kThreads, 0, 1, op.counter_count > 0},
                  stream, op);
    };
    with_rules(launch_with, op.route.rule);
  });
}

}  // namespace expertly::hopper
