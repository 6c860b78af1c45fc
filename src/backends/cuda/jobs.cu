#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;

// Jobs write weights, which a product fetches early, so they do not admit their successor.
template <class Work>
__global__ void __launch_bounds__(kThreads) job_kernel(const __grid_constant__ Work work) {
  grid_dependency_wait();
  work(BlockTeam{}, blockIdx.x);
}

}  // namespace

void run_job(const Job& job, Stream stream) {
  std::visit(
      [&]<class Work>(const Work& work) {
        launch(job_kernel<Work>, {dim3(work.tasks()), kThreads}, stream, work);
      },
      job);
}

}  // namespace expertly::gpu
