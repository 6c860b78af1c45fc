// A RowOp, with a thread block for each task.
#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "ops/rows.h"

namespace expertly::gpu {
namespace {

constexpr int kMaxThreads = 512;

template <class Work>
__global__ void __launch_bounds__(kMaxThreads, 1) row_kernel(const __grid_constant__ Work work) {
  launch_dependents_and_wait();
  run_task(BlockTeam{}, work, blockIdx.x);
}

}  // namespace

// The order of a row's sums follows from the size of its team, and that from its width alone.
void run_rows(const RowOp& op, Stream stream) {
  std::visit(
      [&]<class Work>(const Work& work) {
        const int threads = std::clamp(round_up(members(work), 32), 32, kMaxThreads);
        launch(row_kernel<Work>, {dim3(work.tasks()), threads}, stream, work);
      },
      op);
}

}  // namespace expertly::gpu
