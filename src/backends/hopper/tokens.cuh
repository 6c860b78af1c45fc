// How the consumers of the dense kernel and the GEMV bring their tokens to shared memory.
#pragma once

#include "backends/cuda/quantize.cuh"
#include "backends/hopper/chain.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper {

// What x is, and what the product takes.
enum class Staged : uint8_t { bf16, fp8, bf16_to_fp8 };

// The tokens are interleaved 16 bytes at a time, which makes them the columns of the B operand. The spare
// columns read whatever lies next, and nobody looks at their sums.
//
// kByBlocks makes a column of each block of each token instead, under the 128-byte swizzle: first the four
// blocks of a K tile, then the tokens, and then the K tiles.
template <bool kByBlocks = false>
struct StagedTokens {
  SharedBytes memory;
  const TokenLayout& layout;

  __device__ uint4* piece(uint32_t token, uint32_t index) const {
    if constexpr (kByBlocks) {
      const uint32_t column = 4 * (index / 32 * layout.columns + token) + index / 8 % 4;
      return memory.at<uint4>(layout.pieces_at) + 8 * column + (index ^ column) % 8;
    }
    return memory.at<uint4>(layout.pieces_at) + index * layout.columns + token;
  }

  // The FP8 scales of two blocks of columns.
  __device__ float2* scales(int token, int pair) const {
    return memory.at<float2>(layout.scales_at) + pair * layout.columns + token;
  }
  __device__ float& scale(int token, uint32_t block) const {
    return (&scales(token, block / 2)->x)[block % 2];
  }

  // So many threads copy `count` rows of x, from `first_row` on, and from the row's 16 bytes number
  // `first_word`. A warp that has any calls wake() before it reads.
  template <Staged kKind, class Wake>
  __device__ __forceinline__ void fetch(const gpu::Gemm& gemm, int first_row, int count, int warp,
                                        int threads, const Wake& wake, uint32_t first_word = 0) const {
    constexpr int kAtOnce = kKind == Staged::bf16_to_fp8 ? 3
                            : kKind == Staged::fp8       ? 6
                                                         : 5;     // pieces whose loads are in flight
    constexpr int kWords = kKind == Staged::bf16_to_fp8 ? 2 : 1;  // of 16 bytes, that make a piece
    constexpr int kCols = kKind == Staged::bf16 ? 8 : 16;
    const Divisor& pieces = layout.pieces;
    const uint32_t stride = static_cast<uint32_t>(gemm.x.stride) / (kCols / kWords);
#pragma unroll 1
    for (int first = 32 * warp; first < count * pieces.size(); first += kAtOnce * threads) {
      wake();
      uint4 words[kAtOnce][kWords] = {};
      // Every SM reads the same few lines of scales, and L2 serves a line's readers in turn. So each is read
      // once.
      const int own = first / (kAtOnce * threads) * threads + 32 * warp + gpu::WarpTeam::rank();
      const int scale_token = pieces.quotient(gpu::kQuantizeLanes * own),
                scale_piece = pieces.remainder(gpu::kQuantizeLanes * own);
      float given_scale = 0;
      if (kKind == Staged::fp8) {
        ptx::load_past_l1_if(
            scale_token < count && scale_piece * kCols < gemm.weights.cols,
            gemm.x.scales + ((first_row + scale_token) * stride + scale_piece) / gpu::kQuantizeLanes,
            given_scale);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int item = first + i * threads + gpu::WarpTeam::rank();
        const int token = pieces.quotient(item), index = pieces.remainder(item);
        const bool inside = token < count && index * kCols < gemm.weights.cols;
        const uint32_t from = (first_row + token) * stride + first_word + index * kWords;
#pragma unroll
        for (int j = 0; j < kWords; ++j)
          ptx::load_past_l1_if(inside, static_cast<const uint4*>(gemm.x.data) + from + j, words[i][j]);
      }
      if (kKind == Staged::fp8 && scale_token < count)
        scale(scale_token, scale_piece / gpu::kQuantizeLanes) = given_scale;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i > 0 && first + i * threads >= count * pieces.size()) return;
        const int item = first + i * threads + gpu::WarpTeam::rank();
        const int token = pieces.quotient(item), index = pieces.remainder(item);
        gpu::Quantized staged{words[i][0]};
        if constexpr (kKind == Staged::bf16_to_fp8) staged = gpu::quantize_sixteen(words[i]);
        if (token >= count) continue;
        *piece(token, index) = staged.codes;
        if (kKind == Staged::bf16_to_fp8)
          scale(token, static_cast<uint32_t>(index) / gpu::kQuantizeLanes) = staged.scale;
      }
    }
  }
};

}  // namespace expertly::hopper
