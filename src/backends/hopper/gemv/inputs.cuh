// How a thread block brings the token to shared memory.
//
// A problem's input rows are interleaved 16 bytes at a time, which makes them the columns of wgmma's B
// operand. The spare columns read whatever lies next, and nobody looks at their sums.
#pragma once

#include "backends/cuda/norm.cuh"
#include "backends/cuda/quantize.cuh"
#include "backends/hopper/gemv/block.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::gemv {

// Copies or quantises x into shared memory. `thread` may be any renumbering of the threads that keeps warps
// whole.
__device__ __forceinline__ void stage_inputs(const Problem& problem, const bf16* x, SharedMemory memory,
                                             int thread) {
  const bool fp8 = is_fp8(problem.gemm.weights.format);
  const int cols = problem.gemm.weights.cols;
  const int rows = problem.input_rows;
  const int shift = fp8 ? 4 : 3;  // a piece has 16 columns, or 8
  const int each = problem.padded_cols >> shift;
  // A round waits for its loads, so without a prefetch a second round would wait a second time.
  if (rows > 1 && rows * each > kThreads && 64 * thread < rows * cols) ptx::prefetch_l1(x + 64 * thread);
#pragma unroll 1
  for (int i = thread; i < round_up(rows * each, 32); i += kThreads) {
    const int row = small_quotient(i, each);
    const int piece = i - row * each;
    const bool inside = row < rows && piece << shift < cols;
    const bf16* from = x + (inside ? row * cols + (piece << shift) : 0);
    uint4* to = memory.at<uint4>(problem.inputs) + piece * problem.input_pitch + row;
    if (fp8) {
      const gpu::Quantized result = gpu::quantize_group(from, inside);
      if (row >= rows) continue;
      *to = result.codes;
      memory.at<float>(problem.input_scales)[i / gpu::kQuantizeLanes] = result.scale;
    } else if (rows > 1) {
      // cp.async would ask L2 for each piece by itself, as their places in shared memory are not adjacent.
      if (row < rows) *to = inside ? *reinterpret_cast<const uint4*>(from) : uint4{};
    } else if (row < rows) {
      ptx::cp_async16(ptx::shared_address(to), from, inside);
    }
  }
}

// Leaves the norm's result in shared memory at `y`, with zeros up to `padded_cols`. `gains` are this
// thread's.
__device__ __forceinline__ void normalize_into(const NormOp& norm, const gpu::Floats& gains, Header& header,
                                               bf16* y, int padded_cols) {
  const int thread = gpu::BlockTeam::rank();
  const int col = 8 * thread;
  const bool writes = blockIdx.x == gridDim.x - 1 && col < norm.width;
  gpu::Floats values{};
  if (col < norm.width) values = gpu::norm_inputs(norm, 0, col);
  if (writes && norm.residual) *reinterpret_cast<gpu::Floats*>(norm.residual + col) = values;

  header.squares[thread / 32] = gpu::WarpTeam::sum(gpu::add_squares(values, 0));
  sync_consumers();
  const int lane = gpu::WarpTeam::rank();
  gpu::apply_norm(norm, gpu::WarpTeam::sum(lane < kThreads / 32 ? header.squares[lane] : 0), gains, values);
  if (col < padded_cols) gpu::store_bf16x8(y + col, values.at);
  if (writes) gpu::store_bf16x8(norm.y + col, values.at);
}

}  // namespace expertly::hopper::gemv
