// What surrounds the experts' two products: sort, quantise, combine.
#include <cub/block/block_scan.cuh>

#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/quantize.cuh"

namespace expertly::gpu {
namespace {

constexpr int kSortThreads = Routing::kMaxExperts;  // one for each expert, in the scan
constexpr int kThreads = 128;

__device__ void quantize_share(const QuantizeOp& op, uint32_t block) {
  const int groups = ceil_div(op.cols, kScaleBlock);
  const uint32_t group = block * (blockDim.x / kQuantizeLanes) + threadIdx.x / kQuantizeLanes;
  const int64_t row = group / groups;
  const int col = static_cast<int>(group % groups * kScaleBlock + threadIdx.x % kQuantizeLanes * 16);
  const bool valid = row < op.rows && col < op.cols;
  const int64_t source = valid && op.x_rows ? op.x_rows[row] : row;
  const Quantized result = quantize_group(op.x + source * op.x_stride + col, valid);
  if (!valid) return;
  *reinterpret_cast<uint4*>(op.codes + row * op.cols + col) = result.codes;
  if (col % kScaleBlock == 0) op.scales[group] = result.scale;
}

// Every block counts all the pairs, which costs less than a second launch, and then places its own share.
// The order within an expert varies from run to run; a row's result does not depend on its place.
__device__ void sort_share(const SortOp& op, int blocks) {
  using Scan = cub::BlockScan<uint64_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int earlier[kSortThreads], later[kSortThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int share = ceil_div(op.pairs, blocks);
  const int first = static_cast<int>(blockIdx.x) * share;
  const auto in_range = [&](int id) { return id >= 0 && id < op.experts; };
  earlier[thread] = later[thread] = 0;
  __syncthreads();

  constexpr int kLoads = 8;  // in flight at once
  for (int start = thread; start < op.pairs; start += kLoads * kSortThreads) {
    int ids[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      ids[i] = start + i * kSortThreads < op.pairs ? op.ids[start + i * kSortThreads] : -1;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (in_range(ids[i])) atomicAdd((start + i * kSortThreads < first ? earlier : later) + ids[i], 1);
    }
  }
  __syncthreads();

  const int tokens = earlier[thread] + later[thread];
  const int tiles = ceil_div(tokens, op.tile_tokens);
  uint64_t before = 0;
  Scan(scan_storage).ExclusiveSum(static_cast<uint64_t>(tiles) << 32 | tokens, before);
  const Band all{thread, static_cast<int>(before), tokens, static_cast<int>(before >> 32)};
  for (int tile = static_cast<int>(blockIdx.x); tile < tiles; tile += blocks) {
    op.routed.bands[all.first_token_tile + tile] = all.part(tile, op.tile_tokens);
  }
  if (blockIdx.x == 0 && thread == kSortThreads - 1) *op.routed.token_tiles = all.first_token_tile + tiles;
  if (blockIdx.x == 0 && thread < 2) op.routed.claimed[thread] = 0;
  earlier[thread] += all.first_token;
  __syncthreads();

  for (int pair = first + thread; pair < min(first + share, op.pairs); pair += kSortThreads) {
    const int id = op.ids[pair];
    if (!in_range(id)) continue;
    const int row = atomicAdd(earlier + id, 1);
    op.rows[pair] = row;
    op.sources[row] = pair / op.pairs_per_source;
  }
}

__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const __grid_constant__ SortOp op, int sort_blocks,
                const __grid_constant__ QuantizeOp meanwhile) {
  take_turn();
  if (blockIdx.x < sort_blocks) return sort_share(op, sort_blocks);
  quantize_share(meanwhile, blockIdx.x - sort_blocks);
}

__global__ void __launch_bounds__(kThreads) quantize_kernel(const __grid_constant__ QuantizeOp op) {
  take_turn();
  quantize_share(op, blockIdx.x);
}

__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ ExpertsOp op, const bf16* outputs, const int* rows) {
  take_turn();
  const int width = op.down.rows;
  const int pieces = ceil_div(width, 8 * kThreads);
  const int64_t token = blockIdx.x / pieces;
  const int col = static_cast<int>(blockIdx.x % pieces * kThreads + threadIdx.x) * 8;
  const int lane = WarpTeam::rank();
  const int pair = static_cast<int>(token) * op.top_k + min(lane, op.top_k - 1);
  const float given_weight = op.weights[pair];
  const bool used = lane < op.top_k && op.ids[pair] >= 0 && op.ids[pair] < op.up.experts;
  const int sorted_row = rows ? rows[pair] : pair;
  const int own_row = used ? sorted_row : -1;
  const float own_weight = own_row < 0 ? 0 : op.weight_on_input ? 1 : given_weight;

  constexpr int kLoads = 8;  // in flight at once
  float sum[8] = {};
  for (int first = 0; first < op.top_k; first += kLoads) {
    uint4 packed[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t row = __shfl_sync(kAllLanes, own_row, first + i);
      if (row >= 0 && col < width) packed[i] = *reinterpret_cast<const uint4*>(outputs + row * width + col);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float weight = __shfl_sync(kAllLanes, own_weight, first + i);
      float values[8];
      load_bf16x8(reinterpret_cast<const bf16*>(packed + i), values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[j] = fmaf(weight, values[j], sum[j]);
    }
  }
  if (col >= width) return;
  if (op.shared) {
    const float gate = op.shared_gate ? op.shared_gate[token] : 1;
    float values[8];
    load_bf16x8(op.shared + token * width + col, values);
#pragma unroll
    for (int j = 0; j < 8; ++j) sum[j] = fmaf(gate, values[j], sum[j]);
  }
  store_bf16x8(op.y + token * width + col, sum);
}

int quantize_blocks(const QuantizeOp& op, int threads) {
  return static_cast<int>(
      ceil_div(int64_t{op.rows} * ceil_div(op.cols, kScaleBlock), threads / kQuantizeLanes));
}

}  // namespace

void sort_by_expert(const SortOp& op, const QuantizeOp& meanwhile, Stream stream) {
  const int blocks = lesser(ceil_div(op.pairs, kSortThreads), 32);
  launch(sort_kernel, {dim3(blocks + quantize_blocks(meanwhile, kSortThreads)), kSortThreads}, stream, op,
         blocks, meanwhile);
}

void quantize_rows(const QuantizeOp& op, Stream stream) {
  launch(quantize_kernel, {dim3(quantize_blocks(op, kThreads)), kThreads}, stream, op);
}

void combine_experts(const ExpertsOp& op, const bf16* outputs, const int* rows, Stream stream) {
  launch(combine_kernel, {dim3(op.tokens * ceil_div(op.down.rows, 8 * kThreads)), kThreads}, stream, op,
         outputs, rows);
}

}  // namespace expertly::gpu
