// The pieces of dispatch.cuh as kernels of their own.
#include "backends/cuda/dispatch.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/norm.cuh"
#include "ops/route.h"

namespace expertly::gpu {
namespace {

constexpr int kSortThreads = 1024;
constexpr int kThreads = 128;
constexpr int kManyTokens = 512;  // more blocks of the sum than an H100 holds at 96 registers

// Two blocks must fit on an SM, or those that quantise have too few loads in flight.
__global__ void __maxnreg__(32) sort_kernel(const __grid_constant__ SortOp op, int sort_blocks,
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

__global__ void __launch_bounds__(kThreads)
    spread_kernel(const __grid_constant__ SortOp sort, const __grid_constant__ SpreadOp op) {
  launch_dependents_and_wait();
  const int64_t pair = blockIdx.x;
  if (sort.ids[pair] < 0 || sort.ids[pair] >= sort.experts) return;
  const int64_t source = pair / sort.pairs_per_source;
  const int64_t row = sort.rows[pair];
#pragma unroll 4
  for (int i = BlockTeam::rank(); i < op.pieces; i += kThreads)
    static_cast<uint4*>(op.to)[row * op.pieces + i] =
        static_cast<const uint4*>(op.from)[source * op.pieces + i];
  for (int i = BlockTeam::rank(); i < op.scales; i += kThreads)
    op.scales_to[row * op.scales + i] = op.scales_from[source * op.scales + i];
}

// The norm's arithmetic is norm_kernel's, for a row that one run of its threads covers. Many tokens do
// without what only hides latency: with fewer registers, an SM has more loads in flight.
template <bool kMany, bool kRoutes>
__global__ void __maxnreg__(kMany ? 64 : 96) finish_experts_kernel(const __grid_constant__ FinishOp op) {
  extern __shared__ uint32_t words[];
  const NormOp& norm = op.norm;
  const int64_t token = blockIdx.x;
  const auto col = static_cast<int>(blockIdx.y * FinishOp::kBlockColumns + 8 * threadIdx.x);
  const bool normed = col < norm.width;
  launch_dependents();
  if (!op.routed_earlier) grid_dependency_wait();
  if (kRoutes) {
    if (threadIdx.x < 32) route_token<true>(WarpTeam{}, op.route, op.logits, token, words);
    __syncthreads();
  }
  Floats gains{}, before{};
  if (normed) gains = *reinterpret_cast<const Floats*>(norm.weight + col);
  if (normed) before = stream_before(norm, token, col);
  const TokenSum sum(op.combine, token);

  // A few blocks land on SMs that have not seen this code. So while the experts run they rehearse it, on a
  // column past the row's end.
#pragma unroll 1
  for (int pass = kMany || !op.routed_earlier ? 1 : 0; pass < 2; ++pass) {
    const int own = pass ? col : INT32_MAX / 2;
    const uint4 x = sum.store(own, [&] {
      if (pass) grid_dependency_wait();
    });
    if (!norm.weight) continue;
    Floats values{};
    if (normed) values = add_to_stream(norm, before, reinterpret_cast<const bf16*>(&x));
    if (own < norm.width && norm.residual)
      *reinterpret_cast<Floats*>(norm.residual + token * norm.width + own) = values;
    apply_norm(norm, BlockTeam::sum(add_squares(values, 0)), gains, values);
    store_norm(norm, op.rounded, token, own, values);
  }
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

void spread_rows(const SortOp& sort, const SpreadOp& op, Stream stream) {
  launch(spread_kernel, {dim3(sort.pairs), kThreads}, stream, sort, op);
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
  if (op.logits) return launch(finish_experts_kernel<false, true>, grid, stream, op);
  launch(experts.tokens >= kManyTokens ? finish_experts_kernel<true, false>
                                       : finish_experts_kernel<false, false>,
         grid, stream, op);
}

}  // namespace expertly::gpu
