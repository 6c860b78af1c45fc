// The pieces of dispatch.cuh as kernels of their own.
#include "backends/cuda/dispatch.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/norm.cuh"
#include "ops/route.h"

namespace expertly::gpu {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kThreads = 128;

__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const __grid_constant__ SortOp op, int sort_blocks,
                const __grid_constant__ QuantizeOp meanwhile) {
  __shared__ SortMemory memory;
  launch_dependents_and_wait();
  if (blockIdx.x < sort_blocks)
    return sort_share(BlockTeam{}, op, static_cast<int>(blockIdx.x), sort_blocks, memory);
  quantize_share(BlockTeam{}, meanwhile, blockIdx.x - sort_blocks);
}

__global__ void __launch_bounds__(kThreads) quantize_kernel(const __grid_constant__ QuantizeOp op) {
  launch_dependents_and_wait();
  quantize_share(BlockTeam{}, op, blockIdx.x);
}

// The norm's arithmetic is norm_kernel's, for a row that one run of its threads covers.
__global__ void __maxnreg__(96) finish_experts_kernel(const __grid_constant__ FinishOp op) {
  extern __shared__ uint32_t words[];
  const NormOp& norm = op.norm;
  const int64_t token = blockIdx.x;
  const auto col = static_cast<int>(blockIdx.y * FinishOp::kBlockColumns + 8 * threadIdx.x);
  const bool normed = col < norm.width;
  launch_dependents();
  warm_up(op);
  if (!op.routed_earlier) grid_dependency_wait();
  if (op.logits) {
    if (threadIdx.x < 32) route_token(WarpTeam{}, op.route, op.logits, token, words);
    __syncthreads();
  }
  Floats gains{}, values{};
  if (normed) gains = *reinterpret_cast<const Floats*>(norm.weight + col);
  if (normed) values = stream_before(norm, token, col);
  const uint4 x = TokenSum(op.combine, token).store(col, [] { grid_dependency_wait(); });
  if (!norm.weight) return;

  if (normed) values = add_to_stream(norm, values, reinterpret_cast<const bf16*>(&x));
  if (normed && norm.residual) *reinterpret_cast<Floats*>(norm.residual + token * norm.width + col) = values;
  const float squares = BlockTeam::sum(add_squares(values, 0));
  apply_norm(norm, squares, gains, values);
  store_norm(norm, op.rounded, token, col, values);
}

int quantize_blocks(const QuantizeOp& op, int threads) {
  return static_cast<int>(ceil_div(op.groups(), threads / kQuantizeLanes));
}

}  // namespace

void sort_by_expert(const SortOp& op, const QuantizeOp& meanwhile, Stream stream) {
  // Every block counts all the pairs, so the total work grows with their number.
  const int blocks = min(ceil_div(op.pairs, kSortThreads), 32);
  launch(sort_kernel, {dim3(blocks + quantize_blocks(meanwhile, kSortThreads)), kSortThreads}, stream, op,
         blocks, meanwhile);
}

void quantize_rows(const QuantizeOp& op, Stream stream) {
  launch(quantize_kernel, {dim3(quantize_blocks(op, kThreads)), kThreads}, stream, op);
}

void finish_experts(const FinishOp& op, Stream stream) {
  const ExpertsOp& experts = op.combine.experts;
  const int width = experts.down.rows;
  const Grid grid{dim3(experts.tokens, ceil_div(width, FinishOp::kBlockColumns)),
                  round_up(ceil_div(min(width, FinishOp::kBlockColumns), 8), 32),
                  op.logits ? sizeof(uint32_t) * route_words(op.route) : 0};
  launch(finish_experts_kernel, grid, stream, op);
}

}  // namespace expertly::gpu
