// Kernels in which a token's row is the unit of work.
#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/norm.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"
#include "ops/route.h"

namespace expertly::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kNormThreads = 512;

__device__ int64_t warp_in_grid() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

__global__ void __launch_bounds__(32 * kWarps)
    route_kernel(const __grid_constant__ RouteOp op, const float* raw_logits) {
  extern __shared__ uint32_t words[];
  launch_dependents_and_wait();
  if (warp_in_grid() >= op.tokens) return;
  route_token(WarpTeam{}, op, raw_logits, warp_in_grid(), words + threadIdx.x / 32 * route_words(op));
}

// A thread has kRuns runs of eight columns. With one, few registers let more blocks share an SM.
template <int kRuns>
__global__ void __launch_bounds__(kNormThreads)
    norm_kernel(const __grid_constant__ NormOp op, const __grid_constant__ QuantizeOp rounded) {
  const int64_t token = gridDim.x - 1 - blockIdx.x;  // a prompt's last rows may still be in L2
  const auto column = [](int run) { return static_cast<int>(run * blockDim.x + threadIdx.x) * 8; };
  launch_dependents();
  const auto gains_of = [&](int run) { return *reinterpret_cast<const Floats*>(op.weight + column(run)); };
  Floats first_gains{};
  if (column(0) < op.width) first_gains = gains_of(0);
  // Attention has pushed a large batch's stream out of L2.
  if (op.residual && column(0) < op.width)
    ptx::prefetch_l2(op.stream_before() + token * op.width + column(0));
  grid_dependency_wait();

  // Add the residual, and sum the squares.
  Floats values[kRuns];
  float squares = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (column(run) >= op.width) break;
    values[run] = norm_inputs(op, token, column(run));
    if (op.residual) *reinterpret_cast<Floats*>(op.residual + token * op.width + column(run)) = values[run];
    squares = add_squares(values[run], squares);
  }
  // Scale by the whole row's root mean square.
  squares = BlockTeam::sum(squares);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (column(run) / 256 * 256 >= op.width) break;  // by whole warps
    if (column(run) < op.width) apply_norm(op, squares, run == 0 ? first_gains : gains_of(run), values[run]);
    store_norm(op, rounded, token, column(run), values[run]);
  }
}

}  // namespace

void choose_experts(const RouteOp& op, const float* raw_logits, Stream stream) {
  const size_t shared_bytes = sizeof(uint32_t) * kWarps * route_words(op);
  launch(route_kernel, {dim3(ceil_div(op.tokens, kWarps)), 32 * kWarps, shared_bytes}, stream, op,
         raw_logits);
}

void normalize(const NormOp& op, const QuantizeOp& rounded, Stream stream) {
  launch(op.width <= 8 * kNormThreads ? norm_kernel<1> : norm_kernel<kMaxNormWidth / (8 * kNormThreads)>,
         {dim3(op.tokens), min(round_up(op.width / 8, 32), kNormThreads)}, stream, op, rounded);
}

}  // namespace expertly::gpu
