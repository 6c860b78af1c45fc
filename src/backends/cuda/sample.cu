#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "ops/sample.h"

namespace expertly::gpu {
namespace {

constexpr int kSampleThreads = 1024;

__global__ void __launch_bounds__(kSampleThreads) sample_kernel(const __grid_constant__ SampleOp op) {
  __shared__ SampleHistogram histogram;
  take_turn();
  const Sample sample = RowSampler<BlockTeam>({}, op, blockIdx.x, histogram).sample();
  if (threadIdx.x == 0) op.samples[blockIdx.x] = sample;
}

}  // namespace

void sample(const SampleOp& op, Stream stream) {
  launch(sample_kernel, {dim3(op.rows), kSampleThreads}, stream, op);
}

}  // namespace expertly::gpu
