#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/rope.cuh"
#include "ops/fp8_cache.h"

namespace expertly::gpu {
namespace {

constexpr int kWarps = 4;

__global__ void __launch_bounds__(32 * kWarps) rope_kernel(const __grid_constant__ RopeOp op) {
  __shared__ Rotations rotations;
  const int token = static_cast<int>(gridDim.x - 1 - blockIdx.x);  // a prompt's last rows may still be in L2
  launch_dependents();
  rotations.fill(op.rope, op.batch.positions[token]);
  const int slot = op.batch.cache_slots[token];
  __syncthreads();
  rope_token(
      op, token, rotations, {0, op.query.heads}, {0, op.key.heads},
      [&](bool is_query, int head) {
        return RopeTarget{is_query ? op.queries + (int64_t{token} * op.query.heads + head) * op.query_width
                                   : op.entry(token, slot, head)};
      },
      [] { grid_dependency_wait(); });
}

__global__ void __launch_bounds__(32 * kWarps) odd_width_rope_kernel(const __grid_constant__ RopeOp op) {
  launch_dependents_and_wait();
  const int index = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / 32);
  if (index < rope_heads(op)) rope_head(WarpTeam{}, op, blockIdx.x, index);
}

__global__ void __launch_bounds__(32 * kWarps) encode_kernel(const __grid_constant__ RopeOp op) {
  launch_dependents_and_wait();
  const int index = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (index < op.batch.tokens * op.cache.heads) encode_staged(WarpTeam{}, op, index);
}

}  // namespace

void rotate(RopeOp op, Context context) {
  const int tokens = op.batch.tokens;
  op.staged = reinterpret_cast<bf16*>(context.scratch);
  if (rotates_in_runs(op)) {
    launch(rope_kernel, {dim3(tokens), 32 * kWarps}, context.stream, op);
  } else {
    launch(odd_width_rope_kernel, {dim3(tokens, ceil_div(rope_heads(op), kWarps)), 32 * kWarps},
           context.stream, op);
  }
  if (op.cache.is_fp8())
    launch(encode_kernel, {dim3(ceil_div(tokens * op.cache.heads, kWarps)), 32 * kWarps}, context.stream, op);
}

}  // namespace expertly::gpu
