// Picks the attention kernel's shape, and splits the keys when decoding would leave the GPU idle.
#include "backends/cuda/attention.cuh"
#include "backends/cuda/kernels.h"

namespace expertly::gpu {
namespace {

constexpr int kMaxSplits = 32;  // one for each lane of the merge
constexpr int kMaxSplitBlocks = 512;
constexpr int kDecodeRows = 16;

struct SplitBuffers {
  float* values;
  float* log_sums;

  SplitBuffers(Carver& scratch, const AttentionOp& op)
      : values(scratch.take<float>(size_t{kMaxSplitBlocks} * kDecodeRows * op.value_width)),
        log_sums(scratch.take<float>(size_t{kMaxSplitBlocks} * kDecodeRows)) {}
};

__global__ void __launch_bounds__(kAttentionThreads)
    merge_kernel(const __grid_constant__ AttentionSplits splits, int width, bf16* y) {
  take_turn();
  const int lane = WarpTeam::rank();
  const float log_sum = lane < splits.count ? splits.log_sums[lane * gridDim.x + blockIdx.x] : -INFINITY;
  float own_share = exp2f(log_sum - WarpTeam::max(log_sum));
  own_share /= WarpTeam::sum(own_share);

  const int col = static_cast<int>(blockIdx.y * kAttentionThreads + threadIdx.x);
  float values[kMaxSplits];
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split) {
    const bool written = __shfl_sync(kAllLanes, log_sum, split) != -INFINITY && col < width;
    values[split] = written ? splits.values[(split * gridDim.x + blockIdx.x) * width + col] : 0;
  }
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split)
    sum = fmaf(__shfl_sync(kAllLanes, own_share, split), values[split], sum);
  if (col < width) y[blockIdx.x * width + col] = bf16(sum);
}

template <class Shape>
void launch_blocks(const AttentionOp& op, int row_blocks, const AttentionSplits& splits, Stream stream) {
  const Grid grid{dim3(row_blocks, op.cache.heads, splits.count), kAttentionThreads,
                  sizeof(typename Shape::Shared)};
  launch(attention_kernel<Shape>, grid, stream, op, splits);
}

template <int kKey, int kValue, bool kValueInKey, int kPromptTiles>
void attend_as(const AttentionOp& op, Context context) {
  const Batch& batch = op.batch;
  const int group = op.heads / op.cache.heads;
  if (batch.tokens > batch.sequences) {
    using Shape = AttentionShape<kKey, kValue, kValueInKey, kPromptTiles>;
    return launch_blocks<Shape>(op, batch.tokens * group / Shape::kRows + batch.sequences,
                                {1, nullptr, nullptr}, context.stream);
  }

  using Shape = AttentionShape<kKey, kValue, kValueInKey, kDecodeRows / 16>;
  const int row_blocks = batch.sequences * ceil_div(group, kDecodeRows);
  const int resident =
      multiprocessor_count() * static_cast<int>((size_t{224} << 10) / sizeof(typename Shape::Shared));
  const int wanted = lesser(resident, kMaxSplitBlocks) / (row_blocks * op.cache.heads);
  Carver scratch(context.scratch);
  const SplitBuffers buffers(scratch, op);
  const AttentionSplits splits{op.batch_invariant ? 1 : greater(lesser(wanted, kMaxSplits), 1),
                               buffers.values, buffers.log_sums};
  launch_blocks<Shape>(op, row_blocks, splits, context.stream);
  if (splits.count > 1) {
    const dim3 blocks(batch.tokens * op.heads, ceil_div(op.value_width, kAttentionThreads));
    launch(merge_kernel, {blocks, kAttentionThreads}, context.stream, splits, op.value_width, op.y);
  }
}

}  // namespace

size_t attention_scratch_bytes(const AttentionOp& op) { return carved_size<SplitBuffers>(op); }

void attend(const AttentionOp& op, Context context) {
  if (op.batch.tokens == 0) return;
  const int width = greater(op.key_width, op.value_width);
  if (op.value_column == 0) return attend_as<576, 512, true, 2>(op, context);
  if (width <= 64) return attend_as<64, 64, false, 4>(op, context);
  if (width <= 128) return attend_as<128, 128, false, 4>(op, context);
  attend_as<256, 256, false, 2>(op, context);
}

}  // namespace expertly::gpu
