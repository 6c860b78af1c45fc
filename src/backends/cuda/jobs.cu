#include <cuda_fp8.h>

#include "backends/cuda/kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/evict.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 256;

template <class Work>
__device__ void run_task(const Work& work, int64_t task) {
  work(BlockTeam{}, task);
}

// Whether a block's rows are whole 16-byte vectors of BF16, and those of its codes whole 8-byte ones.
__device__ bool is_vectorisable(const QuantizeFp8& work) {
  const Source& from = work.from;
  return has_block_scales(work.to.format) && from.dtype == DType::bf16 && from.col_stride == 1 &&
         from.row_stride % 8 == 0 && work.to.cols % 8 == 0 &&
         reinterpret_cast<uintptr_t>(from.data) % 16 == 0 &&
         reinterpret_cast<uintptr_t>(work.to.codes) % 8 == 0;
}

// Two words of BF16 pairs. The conversion rounds to even and saturates, as to_e4m3 does.
__device__ uint32_t quantize_four(uint32_t first, uint32_t second, float scale) {
  const auto low = [&](uint32_t pair) { return __uint_as_float(pair << 16) / scale; };
  const auto high = [&](uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000) / scale; };
  return __nv_fp8x4_e4m3(float4{low(first), high(first), low(second), high(second)}).__x;
}

// Most of a refit is BF16 that becomes block FP8. This gives the job's bits, but reads the block once, with
// all its loads in flight together, and keeps it in registers while the scale is found.
__device__ void run_task(const QuantizeFp8& work, int64_t task) {
  if (!is_vectorisable(work)) return work(BlockTeam{}, task);
  constexpr int kLanesInRow = kScaleBlock / 8;
  constexpr int kRowsInPass = kThreads / kLanesInRow;
  constexpr int kPasses = kScaleBlock / kRowsInPass;
  const Patch patch = Patch::of(work.to.rows, work.to.cols, kScaleBlock, kScaleBlock, task);
  const int row = static_cast<int>(threadIdx.x) / kLanesInRow;
  const int col = static_cast<int>(threadIdx.x) % kLanesInRow * 8;
  const int rows = col < patch.cols ? patch.rows - row : 0;  // from this thread's first to the patch's end

  const bf16* from = reinterpret_cast<const bf16*>(work.from.bytes(patch.row + row, patch.col + col));
  uint4 vectors[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto* vector = reinterpret_cast<const uint4*>(from + pass * kRowsInPass * work.from.row_stride);
    vectors[pass] = pass * kRowsInPass < rows ? __ldcs(vector) : uint4{};
  }

  // Without their signs, BF16s order as integers do, with infinities and NaNs on top.
  uint32_t peaks = 0;
#pragma unroll
  for (const uint4& vector : vectors) {
    constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
    peaks = __vmaxu2(peaks, __vmaxu2(__vmaxu2(vector.x & kMagnitudes, vector.y & kMagnitudes),
                                     __vmaxu2(vector.z & kMagnitudes, vector.w & kMagnitudes)));
  }
  const float peak = __uint_as_float(max(peaks << 16, peaks & 0xFFFF0000));
  work.alarm.require(is_finite(peak));
  const float scale = fp8_scale(work.to.format, BlockTeam::max(peak));
  if (threadIdx.x == 0) work.to.scales[task] = scale;

  uint8_t* to = work.to.fp8_codes(patch.row + row) + patch.col + col;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass * kRowsInPass >= rows) continue;
    const uint4& vector = vectors[pass];
    ptx::store_streaming(
        reinterpret_cast<uint2*>(to + int64_t{pass * kRowsInPass} * work.to.cols),
        uint2{quantize_four(vector.x, vector.y, scale), quantize_four(vector.z, vector.w, scale)});
  }
}

template <class Work>
__device__ void run_task(const JobBatch<Work>& batch, int64_t task) {
  const auto index = static_cast<uint32_t>(task);  // a grid's, and 64-bit division is slow
  const Work work = batch.jobs[index / batch.tasks_each];
  run_task(work, index % batch.tasks_each);
}

// With 0, ptxas aims at a full SM, and for that would spill a register of the lookup's.
template <class Work>
constexpr int kMinBlocks = std::is_same_v<Work, LookUpDrafts> ? 1 : 0;

// Jobs write weights, which a GEMM fetches early, so they do not call launch_dependents().
template <class Work>
__global__ void __launch_bounds__(kThreads, kMinBlocks<Work>) job_kernel(const __grid_constant__ Work work) {
  grid_dependency_wait();
  run_task(work, blockIdx.x);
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
