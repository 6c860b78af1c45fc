// How the consumers bring their tokens to shared memory.
//
// The tokens are interleaved 16 bytes at a time, so any run of them can be the columns of wgmma's B operand.
// The instruction's spare columns read whatever lies next, and nobody looks at their sums.
#pragma once

#include "backends/cuda/quantize.cuh"
#include "backends/hopper/skinny/block.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::skinny {

template <class Formats>
class Inputs {
 public:
  __device__ Inputs(const Problem& problem, SharedMemory memory, const Segment& segment)
      : problem_(problem), memory_(memory), segment_(segment), columns_(segment.columns) {
    const int team = small_quotient(thread(), problem.team);
    first_column_ = ptx::opaque(team < problem.teams ? team : columns_);
    first_index_ = ptx::opaque(thread() - team * problem.team);
  }

  __device__ __forceinline__ void fetch() const { is_fp8() && !problem_.gemm.x.scales ? quantize() : copy(); }

 private:
  __device__ bool is_fp8() const { return Formats::is_fp8(problem_.gemm.weights.format); }
  __device__ static int thread() { return static_cast<int>(ptx::opaque(threadIdx.x)); }
  __device__ uint4& piece(int column, int index) const {
    return memory_.at<uint4>(problem_.inputs)[index * problem_.columns + column];
  }
  __device__ float& scale(int column, int block) const {
    return memory_.at<float>(problem_.input_scales)[block * problem_.columns + column];
  }

  // Calls body(column, index) for this thread's pieces of every `kAtOnce`-th of its team's columns. Whole
  // warps take part, so an index may lie past the token's pieces.
  template <int kAtOnce, class Body>
  __device__ __forceinline__ void for_own_pieces(const Body& body) const {
#pragma unroll 1
    for (int column = first_column_; column < columns_; column += kAtOnce * problem_.teams) {
      int index = first_index_;
#pragma unroll 1
      do {
        body(column, index);
        index += problem_.team;
      } while ((index & ~31) < problem_.pieces);
    }
  }

  // cp.async would ask L2 for each piece by itself, as their places in shared memory are not adjacent.
  __device__ __forceinline__ void copy() const {
    const gpu::Gemm::Input& x = problem_.gemm.x;
    const uint32_t shift = is_fp8() ? 4 : 3;  // from pieces to elements
    const uint32_t stride = static_cast<uint32_t>(x.stride) >> shift;
    const uint32_t cols = problem_.gemm.weights.cols;
    constexpr int kAtOnce = 4;  // pieces whose loads are in flight
    for_own_pieces<kAtOnce>([&](int first, uint32_t index) {
      const uint32_t block = index / gpu::kQuantizeLanes;
      uint4 pieces[kAtOnce] = {};
      float scales[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int column = first + i * problem_.teams;
        const uint32_t row = segment_.x_row(::min(column, columns_ - 1));
        if (column >= columns_ || index << shift >= cols) continue;
        pieces[i] = __ldcg(static_cast<const uint4*>(x.data) + (row * stride + index));
        if (is_fp8()) scales[i] = __ldcg(x.scales + (row * ceil_div(cols, uint32_t{kScaleBlock}) + block));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int column = first + i * problem_.teams;
        if (column >= columns_ || index >= problem_.pieces) continue;
        piece(column, index) = pieces[i];
        if (is_fp8() && index % gpu::kQuantizeLanes == 0) scale(column, block) = scales[i];
      }
    });
  }

  __device__ __forceinline__ void quantize() const {
    const gpu::Gemm::Input& x = problem_.gemm.x;
    const auto source = [&](int column, uint32_t index) {
      return static_cast<const bf16*>(x.data) +
             (segment_.x_row(column) * static_cast<uint32_t>(x.stride) + 16 * index);
    };
    const auto prefetch = [&](int column, uint32_t index) {
      if (column < columns_ && 16 * index < problem_.gemm.weights.cols)
        ptx::prefetch_l1(source(column, index));
    };
    prefetch(first_column_ + problem_.teams, first_index_);
    for_own_pieces<1>([&](int column, uint32_t index) {
      prefetch(column + 2 * problem_.teams, index);
      const gpu::Quantized result =
          gpu::quantize_group(source(column, index), 16 * index < problem_.gemm.weights.cols);
      if (index >= problem_.pieces) return;
      piece(column, index) = result.codes;
      scale(column, index / gpu::kQuantizeLanes) = result.scale;
    });
  }

  const Problem& problem_;
  SharedMemory memory_;
  const Segment& segment_;
  int columns_;
  int first_column_, first_index_;  // of this thread's pieces
};

}  // namespace expertly::hopper::skinny
