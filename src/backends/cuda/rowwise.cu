// Kernels in which a token's row is the unit of work.
#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ptx.cuh"
#include "backends/cuda/teams.cuh"
#include "ops/route.h"

namespace expertly::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kNormThreads = 512;

__device__ int64_t warp_in_grid() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

__global__ void __launch_bounds__(32 * kWarps)
    route_kernel(const __grid_constant__ RouteOp op, const float* products) {
  extern __shared__ uint32_t words[];
  take_turn();
  if (warp_in_grid() >= op.tokens) return;
  route_token(WarpTeam{}, op, products, warp_in_grid(), words + threadIdx.x / 32 * route_words(op));
}

struct alignas(16) Floats {
  float at[8];
};

__global__ void __launch_bounds__(kNormThreads) norm_kernel(const __grid_constant__ NormOp op) {
  constexpr int kRuns = kMaxNormWidth / (8 * kNormThreads);
  const int64_t token = blockIdx.x;
  const auto column = [](int run) { return static_cast<int>(run * blockDim.x + threadIdx.x) * 8; };
  admit_successor();
  if (column(0) < op.width) asm volatile("prefetch.global.L2 [%0];" ::"l"(op.weight + column(0)));
  await_predecessors();

  const bf16* x = op.x + (op.token_ids ? op.token_ids[token] : token) * op.x_stride;
  Floats values[kRuns];
  float squares = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (column(run) >= op.width) break;
    load_bf16x8(x + column(run), values[run].at);
    if (op.residual) {
      auto& stream = *reinterpret_cast<Floats*>(op.residual + token * op.width + column(run));
      const Floats before = op.token_ids ? Floats{} : stream;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[run].at[i] = fmaf(values[run].at[i], op.x_scale, before.at[i]);
      stream = values[run];
    }
    for (const float value : values[run].at) squares = fmaf(value, value, squares);
  }

  const float inverse_rms = rsqrtf(BlockTeam::sum(squares) / static_cast<float>(op.width) + op.eps);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (column(run) >= op.width) break;
    const Floats weight = *reinterpret_cast<const Floats*>(op.weight + column(run));
#pragma unroll
    for (int i = 0; i < 8; ++i) values[run].at[i] *= inverse_rms * weight.at[i];
    store_bf16x8(op.y + token * op.y_stride + column(run), values[run].at);
  }
}

}  // namespace

void choose_experts(const RouteOp& op, const float* products, Stream stream) {
  const size_t shared_bytes = sizeof(uint32_t) * kWarps * route_words(op);
  launch(route_kernel, {dim3(ceil_div(op.tokens, kWarps)), 32 * kWarps, shared_bytes}, stream, op, products);
}

void normalize(const NormOp& op, Stream stream) {
  launch(norm_kernel, {dim3(op.tokens), lesser(round_up(op.width / 8, 32), kNormThreads)}, stream, op);
}

}  // namespace expertly::gpu
