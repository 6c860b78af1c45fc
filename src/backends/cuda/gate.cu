#include "backends/cuda/half_warp.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/recurrent.h"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;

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
  if (op.width <= 128) return launch_with<HalfWarpTeam>(op, 16, kThreads, stream);
  if (op.width <= 256) return launch_with<WarpTeam>(op, 32, kThreads, stream);
  const int threads = min(round_up(ceil_div(op.width, 8), 32), kThreads);
  launch_with<BlockTeam>(op, threads, threads, stream);
}

}  // namespace expertly::gpu
