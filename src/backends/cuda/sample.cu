#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "ops/adjust.h"
#include "ops/sample.h"

namespace expertly::gpu {
namespace {

constexpr int kAdjustThreads = 1024;
constexpr int kSurveyWarps = 4;
constexpr int kFinishThreads = 512;

__global__ void __launch_bounds__(kAdjustThreads) adjust_kernel(const __grid_constant__ SampleOp op) {
  __shared__ uint32_t counts[kAdjustmentTokens];
  launch_dependents_and_wait();
  adjust_logits(BlockTeam{}, op, blockIdx.y, static_cast<int>(blockIdx.x), counts);
}

__global__ void __launch_bounds__(32 * kSurveyWarps) survey_kernel(const __grid_constant__ SampleOp op) {
  launch_dependents_and_wait();
  const int slice = static_cast<int>(blockIdx.x * kSurveyWarps + threadIdx.x / 32);
  // The head has just written the last rows, so they may still be in L2.
  if (slice < slices_of(op.vocab)) survey_slice<WarpTeam, 32>(op, op.rows - 1 - blockIdx.y, slice);
}

// Two blocks on an SM let 256 rows run at once.
__global__ void __launch_bounds__(kFinishThreads, 2) finish_kernel(const __grid_constant__ SampleOp op) {
  __shared__ uint32_t bins[kNucleusBins];
  launch_dependents_and_wait();
  RowSampler<BlockTeam, WarpTeam, 32>(op, blockIdx.x, bins).run();
}

}  // namespace

void sample(const SampleOp& op, Stream stream) {
  if (op.rows == 0) return;
  launch(adjust_kernel, {dim3(adjustment_parts(op), op.rows), kAdjustThreads}, stream, op);
  launch(survey_kernel, {dim3(ceil_div(slices_of(op.vocab), kSurveyWarps), op.rows), 32 * kSurveyWarps},
         stream, op);
  launch(finish_kernel, {dim3(op.rows), kFinishThreads}, stream, op);
}

}  // namespace expertly::gpu
