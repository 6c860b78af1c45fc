#include "backends/cuda/bf16.cuh"
#include "backends/cuda/half_warp.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/recurrent.h"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kNormedWidth = 128;

struct alignas(16) Gains {
  float at[8];
};

// A head is one pass of its team: half a warp for up to 128 elements, a warp for 256, and else a thread
// block. The function is a constant, which keeps the code short enough to matter little when it is cold.
template <class Team, GateOp::Function kFunction>
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ GateOp params) {
  GateOp op = params;
  op.function = kFunction;
  const auto task = static_cast<int>((size_t{blockIdx.x} * blockDim.x + threadIdx.x) / Team::size());
  const int head = task % op.heads;
  launch_dependents();
  if (op.weight && 8 * Team::rank() < op.width)
    ptx::prefetch_l2(op.weight + head * op.weight_step + 8 * Team::rank());
  grid_dependency_wait();
  if (task < op.tokens * op.heads) gate_head(Team{}, op, task / op.heads, head);
}

// The delta rules' gate, which every prompt passes in most of a hybrid's layers. It has gate_head's
// arithmetic, with all its loads in flight together.
__global__ void __launch_bounds__(kThreads) normed_gate_kernel(const __grid_constant__ GateOp op) {
  const auto task = static_cast<int>(blockIdx.x * (kThreads / 16) + threadIdx.x / 16);
  const int head = task % op.heads, col = 8 * HalfWarpTeam::rank();
  launch_dependents();
  const Gains gains = *reinterpret_cast<const Gains*>(op.weight + head * op.weight_step + col);
  grid_dependency_wait();
  if (task >= op.tokens * op.heads) return;

  bf16* y = op.y + int64_t{task} * kNormedWidth + col;
  float values[8], gates[8], squares = 0;
  load_bf16x8(y, values);
  load_bf16x8(op.gate.at(task / op.heads, head) + col, gates);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    squares = fmaf(values[i], values[i], squares);
    values[i] *= (op.function == GateOp::Function::silu ? gates[i] : 1) * quick_sigmoid(gates[i]);
  }
  const float inverse_rms = op.inverse_rms(HalfWarpTeam::sum(squares));
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= inverse_rms * gains.at[i];
  store_bf16x8(y, values);
}

bool suits_normed_kernel(const GateOp& op) {
  const auto aligned = [](const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; };
  return op.norm == GateOp::Norm::before && op.width == kNormedWidth && op.weight && !op.one_for_each_head &&
         op.function != GateOp::Function::softplus && aligned(op.y) && aligned(op.weight) &&
         aligned(op.gate.data) &&
         (op.gate.stride | op.gate.head_step | op.gate.run_step | op.weight_step) % 8 == 0;
}

template <class Team>
void launch_with(const GateOp& op, int lanes, int threads, Stream stream) {
  using Function = GateOp::Function;
  const auto kernel = op.function == Function::sigmoid ? gate_kernel<Team, Function::sigmoid>
                      : op.function == Function::silu  ? gate_kernel<Team, Function::silu>
                                                       : gate_kernel<Team, Function::softplus>;
  launch(kernel, {dim3(ceil_div(int64_t{op.tokens} * op.heads * lanes, threads)), threads}, stream, op);
}

}  // namespace

void gate(const GateOp& op, Stream stream) {
  if (suits_normed_kernel(op))
    return launch(normed_gate_kernel, {dim3(ceil_div(op.tokens * op.heads, kThreads / 16)), kThreads}, stream,
                  op);
  if (op.width <= 128) return launch_with<HalfWarpTeam>(op, 16, kThreads, stream);
  if (op.width <= 256) return launch_with<WarpTeam>(op, 32, kThreads, stream);
  const int threads = min(round_up(ceil_div(op.width, 8), 32), kThreads);
  launch_with<BlockTeam>(op, threads, threads, stream);
}

}  // namespace expertly::gpu
