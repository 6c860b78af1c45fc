// A stage of the portable GEMM's ring in shared memory, and the copies that fill it.
#pragma once

#include "backends/cuda/tiles.h"
#include "backends/ptx/memory.cuh"

namespace expertly::portable {

// Each row permutes its pieces of 16 bytes, which spreads ldmatrix over the banks.
template <int kRows>
struct alignas(kBlockBytes) Block {
  static constexpr int kPieces = kBlockBytes / 16;

  uint4 rows[kRows][kPieces];

  __device__ static uint32_t offset(uint32_t row, uint32_t piece) {
    return 16 * (row * kPieces + (piece ^ row % 8));
  }
};

// The kernel's compile-time shape. In a gated GEMM, strips of 8 gate rows and 8 up rows alternate.
template <Format kWeightFormat, TileShape kShape>
struct Config {
  static constexpr Format kFormat = kWeightFormat;
  static constexpr bool kFp8 = is_fp8(kFormat);
  static constexpr bool kFourBit = is_four_bit(kFormat);
  static constexpr int kRows = kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kTokenWarps = kShape.token_warps;
  static constexpr int kTokenMultiple = kShape.token_multiple;
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kStages = kShape.stages;
  static constexpr int kBlocksPerSm = kShape.blocks_per_sm;
  static constexpr int kTokenElementBytes = kFp8 ? 1 : 2;
  static constexpr int kStripBytes = kBlocks * Atom::bytes(kFormat);

  struct Stage {
    Block<kTokens> tokens[kBlocks];
    std::conditional_t<kFourBit, uint8_t[kRows / Atom::kRows][kStripBytes], Block<kRows>[kBlocks]> weights;
  };
  struct Scales {
    alignas(8) float tokens[kBlocks][kTokens];
    float2 weights[kBlocks];  // of even and odd strips
  };
  using Sums = float[kTokens][kRows + 4];  // padded to spread over the banks

  struct Shared {
    union {
      Stage stages[kStages];
      Sums sums;
    };
    Scales scales[kFp8 ? kStages : 1];
  };

  __device__ static int first_output(const Weights& weights, const gpu::Tile& tile) {
    return tile.row_tile * (weights.parts > 1 ? kRows / 2 : kRows);
  }
};

// Copies a tile's weights. What lies past the matrix's edges arrives as zeros.
template <class C>
class WeightFetch {
 public:
  __device__ WeightFetch(const Weights& weights, const gpu::Tile& tile) {
    const bool gated = weights.parts > 1;
    const int strip = C::kFourBit ? line() : line() / 8;
    const int output =
        C::first_output(weights, tile) + (gated ? strip / 2 : strip) * 8 + (C::kFourBit ? 0 : line() % 8);
    const int64_t matrix = tile.expert * weights.parts + (gated ? strip % 2 : 0);
    const int line_bytes = C::kFourBit ? ceil_div(weights.cols, Atom::kCols) * Atom::bytes(C::kFormat)
                                       : weights.cols * C::kTokenElementBytes;
    const int64_t first = C::kFourBit ? matrix * ceil_div(weights.rows, Atom::kRows) + output / Atom::kRows
                                      : matrix * weights.rows + output;
    const int outputs_apart = gated ? 8 : 16;
    from_ = weights.codes + first * line_bytes + 16 * piece();
    to_ = C::kFourBit ? ptx::opaque(line() * C::kStripBytes + 16 * piece())
                      : ptx::opaque(Block<C::kRows>::offset(line(), piece()));
    apart_ = outputs_apart * line_bytes;
    own_lines_ = ptx::opaque(ceil_div(::max(weights.rows - output, 0), outputs_apart));
    own_bytes_ = ptx::opaque(line_bytes - 16 * piece());
  }

  __device__ __forceinline__ void operator()(typename C::Stage& stage, int k_tile) const {
    const uint32_t to = ptx::shared_address(stage.weights) + to_;
    if constexpr (C::kFourBit) {
#pragma unroll
      for (int i = 0; i < C::kStripBytes; i += 16 * kLanes) {
        const int byte = k_tile * C::kStripBytes + i;
        if (i + 16 * piece() < C::kStripBytes)
          ptx::cp_async16(to + i, from_ + byte, own_lines_ > 0 && byte < own_bytes_);
      }
    } else {
      const std::byte* from = from_ + k_tile * C::kBlocks * kBlockBytes;
#pragma unroll
      for (int i = 0; i < C::kRows / 16; ++i, from += apart_) {
#pragma unroll
        for (int block = 0; block < C::kBlocks; ++block) {
          ptx::cp_async16(to + (block * C::kRows + 16 * i) * kBlockBytes, from + block * kBlockBytes,
                          i < own_lines_ && (k_tile * C::kBlocks + block) * kBlockBytes < own_bytes_);
        }
      }
    }
  }

 private:
  // So many threads share a line of memory: a row, or a four-bit strip.
  static constexpr int kLanes = C::kFourBit ? kThreads / (C::kRows / Atom::kRows) : kThreads / 16;

  __device__ static int line() { return static_cast<int>(threadIdx.x / kLanes); }
  __device__ static int piece() { return static_cast<int>(threadIdx.x % kLanes); }

  const std::byte* from_;
  uint32_t to_, apart_;
  int own_lines_, own_bytes_;
};

// Gathers a tile's tokens. Rows of the stage past them keep what they held: they feed only sums that nobody
// stores.
template <class C>
class TokenFetch {
 public:
  __device__ TokenFetch(const gpu::Gemm& gemm, const gpu::Tile& tile)
      : from_(ptx::opaque(static_cast<const uint4*>(gemm.x.data) +
                          tile.expert * gemm.x.expert_stride / kElementsIn16 + piece())),
        own_tokens_(ptx::opaque(tile.tokens - token())),
        own_pieces_(ptx::opaque(gemm.weights.cols / kElementsIn16 - piece())) {
#pragma unroll
    for (int i = 0; i < C::kTokens / 16; ++i)
      offsets_[i] =
          ptx::opaque<uint32_t>(gemm.x.row_of(tile, 16 * i + token()) * (gemm.x.stride / kElementsIn16));
  }

  __device__ __forceinline__ void operator()(typename C::Stage& stage, int k_tile) const {
    const int first = k_tile * C::kBlocks * kLanes;
    const uint4* from = ptx::opaque(from_ + first);
    const uint32_t to = ptx::opaque(ptx::shared_address(stage.tokens) + to_);
#pragma unroll
    for (int i = 0; i < C::kTokens / 16; ++i) {
#pragma unroll
      for (int block = 0; block < C::kBlocks; ++block) {
        if (16 * i >= own_tokens_) continue;
        ptx::cp_async16(to + (block * C::kTokens + 16 * i) * kBlockBytes, from + offsets_[i] + block * kLanes,
                        first + block * kLanes < own_pieces_);
      }
    }
  }

 private:
  static constexpr int kLanes = kThreads / 16;
  static constexpr int kElementsIn16 = 16 / C::kTokenElementBytes;

  __device__ static int token() { return static_cast<int>(threadIdx.x / kLanes); }
  __device__ static int piece() { return static_cast<int>(threadIdx.x % kLanes); }

  const uint4* from_;
  int own_tokens_, own_pieces_;
  uint32_t to_ = ptx::opaque(Block<C::kTokens>::offset(token(), piece()));
  uint32_t offsets_[C::kTokens / 16];  // in units of 16 bytes, which reaches 64 GiB
};

// A thread copies at most one token's FP8 scale and one of the weights' in each stage.
template <class C>
class ScaleFetch {
 public:
  __device__ ScaleFetch(const gpu::Gemm& gemm, const gpu::Tile& tile) : gemm_(gemm) {
    static_assert(C::kBlocks * C::kTokens <= kThreads);
    if constexpr (C::kFp8) {
      const Weights& weights = gemm.weights;
      const int matrix = tile.expert * weights.parts + (weights.parts > 1 ? thread() % 2 : 0);
      const int row =
          matrix * ceil_div(weights.rows, kScaleBlock) + C::first_output(weights, tile) / kScaleBlock;
      first_of_token_ = ptx::opaque(gemm.x.row_of(tile, thread() % C::kTokens) * blocks());
      first_of_weights_ = ptx::opaque(row * blocks());
    }
  }

  __device__ __forceinline__ void operator()(typename C::Shared& shared, int stage, int k_tile) const {
    if constexpr (C::kFp8) {
      const typename C::Scales& to = shared.scales[stage];
      if (thread() < C::kBlocks * C::kTokens)
        copy(to.tokens, gemm_.x.scales, first_of_token_, k_tile, thread() / C::kTokens);
      if (thread() < 2 * C::kBlocks && has_block_scales(gemm_.weights.format))
        copy(to.weights, gemm_.weights.scales, first_of_weights_, k_tile, thread() / 2);
    }
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ int blocks() const { return ceil_div(gemm_.weights.cols, kScaleBlock); }

  __device__ __forceinline__ void copy(const void* to, const float* from, int first, int k_tile,
                                       int block) const {
    block = k_tile * C::kBlocks + (C::kBlocks > 1 ? block : 0);
    ptx::cp_async4(ptx::shared_address(to) + sizeof(float) * thread(), from + (first + block),
                   block < blocks());
  }

  const gpu::Gemm& gemm_;
  int first_of_token_ = 0, first_of_weights_ = 0;
};

}  // namespace expertly::portable
