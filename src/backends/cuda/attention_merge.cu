// The reduction of split-KV: merges each row's splits in order.
#include "backends/cuda/attention_merge.h"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/quantize.cuh"
#include "backends/cuda/softmax.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kMergeThreads = 128;

// Reads the splits' results for some columns of one row.
template <int kColumns>
class RowSplits {
 public:
  __device__ RowSplits(const AttentionOp& op, const SplitResults& results, int row, int column)
      : states_(results.states + row * results.splits.max_splits),
        values_(results.values + row * results.splits.max_splits * results.width + column),
        width_(results.width) {
    const int position = op.batch.positions[row / op.heads];
    count_ = KeyWalk(results.splits, results.kv_tile_keys, op.window, position, position).splits;
  }

  __device__ int count() const { return count_; }
  __device__ Partial<kColumns> operator()(int split) const {
    return Partial<kColumns>::load(states_ + split, values_ + split * width_);
  }

 private:
  friend class ColumnMerge;

  const SoftmaxState* states_;
  const float* values_;
  int width_, count_;
};

template <int kColumns, int kBatch>
__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_kernel(const __grid_constant__ AttentionOp op, const __grid_constant__ SplitResults results,
                 const __grid_constant__ GateOp gate, const __grid_constant__ QuantizeOp rounded) {
  launch_dependents();
  const int first = static_cast<int>(blockIdx.x * kMergeThreads + threadIdx.x) * kColumns;
  const int row = first / op.value_width;
  if (row >= op.batch.decoding * op.heads) return;
  const RowSplits<kColumns> splits(op, results, row, first % op.value_width);
  Partial<kColumns> total{SoftmaxState::of_sink(op.sinks, row % op.heads)};
  const int gate_step = gate.one_for_each_head ? 0 : 1;
  const bf16* gates = gate.heads > 0
                          ? gate.gate.at(row / op.heads, row % op.heads) + first % op.value_width * gate_step
                          : nullptr;
  grid_dependency_wait();
  bf16 own_gates[kColumns] = {};
#pragma unroll
  for (int i = 0; i < kColumns && gates; ++i) own_gates[i] = gates[i * gate_step];
  total.template add<kBatch>(splits.count(), splits);
  auto outputs = total.outputs();
#pragma unroll
  for (int i = 0; i < kColumns && gates; ++i)
    outputs.at[i] = nearest_bf16(outputs.at[i] * gate.factor(static_cast<float>(own_gates[i])));
  if (rounded.rows == 0) return total.store(op.y + first, outputs);
  using Team = std::conditional_t<kColumns * kMergeThreads == kScaleBlock, BlockTeam, WarpTeam>;
  store_rounded(rounded, first, outputs.at, [](float own) { return Team::max(own); });
}

// The shape of the merge that also does MLA's value projection. A cluster has one row. Each block merges some
// of its columns and sends them to all, and then makes some outputs.
struct Projecting {
  static constexpr int kMaxTokens = 2;
  static constexpr int kColumns = 512;
  static constexpr int kOutputs = 128;
  static constexpr int kBlocks = Cluster::kMaxBlocks;
  static constexpr int kThreads = 256;
  static constexpr int kColumnLanes = kBlocks * kThreads / kColumns;
  static constexpr int kOutputLanes = kBlocks * kThreads / kOutputs;
  static constexpr int kRuns = kColumns / (8 * kOutputLanes);  // a thread holds this many runs of 8 weights
};

// Merges the splits of a warp's columns. The layer waits for every instruction here, so the addresses are
// ready before attention has finished, and the lanes divide the splits' weights among them.
class ColumnMerge {
 public:
  __device__ ColumnMerge(const RowSplits<1>& splits, int column_lane)
      : states_(ptx::opaque(reinterpret_cast<const float2*>(splits.states_ + WarpTeam::rank()))),
        values_(ptx::opaque(splits.values_ + column_lane * Projecting::kColumns)),
        count_(ptx::opaque(splits.count())),
        column_lane_(column_lane) {}

  __device__ __forceinline__ float result() const {
    SoftmaxState total = SoftmaxState::none();
    float value = 0;
    int first = 0;
#pragma unroll 1
    do {
      add_batch(first, total, value);
    } while ((first += kBatch) < count_);
    return __fdividef(sum_of_lanes<kLanes>(value), WarpTeam::sum(total.sum));
  }

 private:
  static constexpr int kBatch = 2 * 32;  // a lane has the states of two
  static constexpr int kLanes = Projecting::kColumnLanes;

  __device__ __forceinline__ void add_batch(int first, SoftmaxState& total, float& value) const {
    float2 states[2];  // top and sum
    float values[kBatch / kLanes] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      states[i] = {SoftmaxState::none().top, 0};
      ptx::load_if(32 * i < count_ - first - WarpTeam::rank(), states_ + first + 32 * i, states[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch / kLanes; ++i) {
      ptx::load_past_l1_if(kLanes * i < count_ - first - column_lane_,
                           values_ + first * Projecting::kColumns + kLanes * i * Projecting::kColumns,
                           values[i]);
    }
    const float keep = total.raise(WarpTeam::max(fmaxf(states[0].x, states[1].x)));
    const float weights[] = {total.weight(states[0].x), total.weight(states[1].x)};
    total.sum = keep * total.sum + weights[0] * states[0].y + weights[1] * states[1].y;
    value *= keep;
#pragma unroll
    for (int i = 0; i < kBatch / kLanes; ++i)
      value += __shfl_sync(kAllLanes, weights[kLanes * i / 32], kLanes * i % 32 + column_lane_) * values[i];
  }

  const float2* states_;
  const float* values_;
  int count_, column_lane_;
};

// Two blocks take half of an SM's registers, which lets the output projection start beside them.
__global__ void __launch_bounds__(Projecting::kThreads, 4)
    project_kernel(const __grid_constant__ AttentionOp op, const __grid_constant__ SplitResults results,
                   const bf16* weights, bf16* y) {
  if (!kCompiledForHopper) return;
  using P = Projecting;
  __shared__ Inbox<float[P::kColumns]> merged;
  launch_dependents();
  merged.open();
  const int row = static_cast<int>(blockIdx.x / P::kBlocks);
  const int thread = static_cast<int>(blockIdx.x % P::kBlocks * P::kThreads + threadIdx.x);
  const int output = thread / P::kOutputLanes;
  const auto first_of_run = [&](int run) { return 8 * (run * P::kOutputLanes + thread % P::kOutputLanes); };
  // Fetch the projection's weights while attention still runs.
  __shared__ uint4 own_weights[P::kRuns][P::kThreads];
#pragma unroll
  for (int run = 0; run < P::kRuns; ++run) {
    ptx::cp_async16(ptx::shared_address(&own_weights[run][threadIdx.x]),
                    weights + (row % op.heads * P::kOutputs + output) * P::kColumns + first_of_run(run),
                    true);
  }
  const int column = thread / P::kColumnLanes;
  const int lane = thread % P::kColumnLanes;
  const ColumnMerge merge(RowSplits<1>(op, results, row, column), lane);
  merged.await_opening();
  grid_dependency_wait();

  // Merge one column, and send it to every block of the cluster.
  const float value = merge.result();
#pragma unroll
  for (int first = 0; first < P::kBlocks; first += P::kColumnLanes)
    merged.send(first + lane, &merged.contents[column], value);
  ptx::cp_async_wait_all();
  float factors[P::kRuns][8];
#pragma unroll
  for (int run = 0; run < P::kRuns; ++run)
    load_bf16x8(reinterpret_cast<const bf16*>(&own_weights[run][threadIdx.x]), factors[run]);
  merged.await_contents();

  // Project the merged row.
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 2 * P::kRuns; ++i) {
    const float4 x = reinterpret_cast<const float4*>(merged.contents + first_of_run(i / 2))[i % 2];
    const float* w = factors[i / 2] + i % 2 * 4;
    sums[i % 4] += x.x * w[0] + x.y * w[1] + x.z * w[2] + x.w * w[3];
  }
  const float sum = sum_of_lanes<P::kOutputLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  if (thread % P::kOutputLanes == 0) y[row * P::kOutputs + output] = bf16(sum);
}

}  // namespace

void merge_splits(const AttentionOp& op, const SplitResults& results, Stream stream, const GateOp& gate,
                  const QuantizeOp& rounded) {
  const int values = op.batch.decoding * op.heads * op.value_width;
  // A thread takes one column while that makes at most two blocks for each SM, and else four.
  const bool few = values <= 2 * multiprocessor_count() * kMergeThreads;
  launch(few ? merge_kernel<1, 32> : merge_kernel<4, 8>,
         {dim3(ceil_div(values, (few ? 1 : 4) * kMergeThreads)), kMergeThreads, 0, 1, true}, stream, op,
         results, gate, rounded);
}

// The fused projection adds in another order than the GEMM, so batch invariance rules it out.
bool merge_can_project(const AttentionOp& op, const LinearOp& projection) {
  const Weights& weights = projection.weights;
  return Card::current().runs_hopper_code() && !op.batch_invariant && !op.sinks &&
         op.batch.tokens <= Projecting::kMaxTokens && weights.format == Format::bf16 && !weights.bias &&
         weights.cols == Projecting::kColumns && weights.rows == Projecting::kOutputs;
}

void merge_and_project(const AttentionOp& op, const SplitResults& results, const LinearOp& projection,
                       Stream stream) {
  launch(project_kernel,
         {dim3(op.batch.decoding * op.heads * Projecting::kBlocks), Projecting::kThreads, 0,
          Projecting::kBlocks, true},
         stream, op, results, reinterpret_cast<const bf16*>(projection.weights.codes),
         static_cast<bf16*>(projection.y));
}

}  // namespace expertly::gpu
