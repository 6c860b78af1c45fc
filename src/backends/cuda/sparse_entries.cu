// The kernels that prepare sparse attention's queries and cache entries.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/sparse.h"
#include "backends/cuda/teams.cuh"
#include "ops/sparse_parts.h"

namespace expertly::gpu {
namespace {

constexpr int kHeadWarps = 4;
constexpr int kMaxPoolThreads = 512;

__global__ void __launch_bounds__(32 * kHeadWarps) heads_kernel(const __grid_constant__ HeadsOp op) {
  launch_dependents_and_wait();
  const int64_t index = int64_t{blockIdx.x} * kHeadWarps + threadIdx.x / 32;
  if (index < int64_t{op.tokens} * op.heads) transform_head(WarpTeam{}, op, index);
}

__global__ void __launch_bounds__(kMaxPoolThreads, 1) pool_kernel(const __grid_constant__ PoolOp op) {
  launch_dependents_and_wait();
  pool_block(BlockTeam{}, op, static_cast<int>(blockIdx.x));
}

}  // namespace

void transform_heads(const HeadsOp& op, Stream stream) {
  launch(heads_kernel, {dim3(ceil_div(int64_t{op.tokens} * op.heads, kHeadWarps)), 32 * kHeadWarps}, stream,
         op);
}

void pool(const PoolOp& op, Stream stream) {
  const int threads = min(round_up(op.blocks.width, 32), kMaxPoolThreads);
  launch(pool_kernel, {dim3(op.blocks.batch.tokens), threads}, stream, op);
}

}  // namespace expertly::gpu
