// The pieces of dispatch.cuh as kernels of their own.
#include "backends/cuda/dispatch.cuh"
#include "backends/cuda/launch.cuh"

namespace expertly::gpu {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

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

__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineOp op) {
  launch_dependents_and_wait();
  const auto piece = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (piece < op.pieces()) combine_piece(op, piece);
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

void combine_experts(const CombineOp& op, Stream stream) {
  launch(combine_kernel, {dim3(ceil_div(op.pieces(), kWarps)), kThreads}, stream, op);
}

}  // namespace expertly::gpu
