// How the consumers of the dense kernel and the GEMV bring their tokens to shared memory.
#pragma once

#include "backends/cuda/quantize.cuh"
#include "backends/hopper/chain.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper {

// The tokens are interleaved 16 bytes at a time, which makes them the columns of the B operand. The spare
// columns read whatever lies next, and nobody looks at their sums.
struct StagedTokens {
  SharedBytes memory;
  const TokenLayout& layout;

  __device__ uint4* piece(int token, int index) const {
    return memory.at<uint4>(layout.pieces_at) + index * layout.columns + token;
  }

  // The FP8 scales of two blocks of columns.
  __device__ float2* scales(int token, int pair) const {
    return memory.at<float2>(layout.scales_at) + pair * layout.columns + token;
  }
  __device__ float& scale(int token, uint32_t block) const {
    return (&scales(token, block / 2)->x)[block % 2];
  }

  // What x is, and what the product takes.
  enum class Kind : uint8_t { bf16, fp8, bf16_to_fp8 };

  // kThreads threads copy `count` rows of x, from `first_row` on, and from the row's 16 bytes number
  // `first_word`. A warp that has any calls wake() before it reads.
  template <Kind kKind, int kThreads, class Wake>
  __device__ __forceinline__ void fetch(const gpu::Gemm& gemm, int first_row, int count, int warp,
                                        const Wake& wake, uint32_t first_word = 0) const {
    constexpr int kAtOnce = kKind == Kind::bf16_to_fp8 ? 3 : 4;  // pieces whose loads are in flight
    constexpr int kWords = kKind == Kind::bf16_to_fp8 ? 2 : 1;   // of 16 bytes, that make a piece
    constexpr int kCols = kKind == Kind::bf16 ? 8 : 16;
    const Divisor& pieces = layout.pieces;
    const uint32_t stride = static_cast<uint32_t>(gemm.x.stride) / (kCols / kWords);
#pragma unroll 1
    for (int first = 32 * warp; first < count * pieces.size(); first += kAtOnce * kThreads) {
      wake();
      uint4 words[kAtOnce][kWords] = {};
      float given_scales[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int item = first + i * kThreads + gpu::WarpTeam::rank();
        const int token = pieces.quotient(item), index = pieces.remainder(item);
        const bool inside = token < count && index * kCols < gemm.weights.cols;
        const uint32_t from = (first_row + token) * stride + first_word + index * kWords;
#pragma unroll
        for (int j = 0; j < kWords; ++j)
          ptx::load_past_l1_if(inside, static_cast<const uint4*>(gemm.x.data) + from + j, words[i][j]);
        if (kKind == Kind::fp8)
          ptx::load_past_l1_if(inside, gemm.x.scales + from / gpu::kQuantizeLanes, given_scales[i]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i > 0 && first + i * kThreads >= count * pieces.size()) return;
        const int item = first + i * kThreads + gpu::WarpTeam::rank();
        const int token = pieces.quotient(item), index = pieces.remainder(item);
        gpu::Quantized staged{words[i][0], given_scales[i]};
        if constexpr (kKind == Kind::bf16_to_fp8) staged = gpu::quantize_sixteen(words[i]);
        if (token >= count) continue;
        *piece(token, index) = staged.codes;
        if (kKind != Kind::bf16)
          scale(token, static_cast<uint32_t>(index) / gpu::kQuantizeLanes) = staged.scale;
      }
    }
  }
};

}  // namespace expertly::hopper
