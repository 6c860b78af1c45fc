// A KV tile in shared memory, as BF16 entries or as an FP8 cache's codes.
#pragma once

#include "backends/cuda/bf16.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/mma.cuh"

namespace expertly::gpu {

// Each row permutes the runs of 8 within its 128-byte lines, which spreads ldmatrix over the banks. Padding
// the rows would too, but cp.async is slower into lines that are not aligned: on an H200, GQA decoding
// reached 92% of the read ceiling with padding, and 98% with this.
template <int kRows, int kColumns>
struct alignas(128) SwizzledRows {
  bf16 rows[kRows][kColumns];

  __device__ static int swizzle(uint32_t row) { return static_cast<int>(row % 8 * 8); }

  // The offsets are constants in unrolled loops, and so cost no instructions.
  __device__ bf16* at(int row, int column, int row_offset = 0, int column_offset = 0) {
    const int in_line = (column + column_offset % 64) ^ swizzle(row + row_offset % 8);
    return rows[row] + in_line + (row_offset * kColumns + column_offset / 64 * 64);
  }
};

// The E2M5 codes and the scales of some keys, which become mma's B fragments in registers.
//
// ldmatrix moves 16-bit elements, so a thread gets neighbouring columns where mma wants others. No byte is
// moved to mend that. The queries' columns are permuted as the keys' are, and the sums' columns are put back
// in order once, at the end.
template <int kKeys, int kWidth>
struct CodeStage {
  static constexpr int kColumnsAtOnce = 16 * 32 / kKeys;  // in one ldmatrix

  // Fragments hold 2^-32 of their value. Shifted into a BF16, a code reads as 2^-126 of itself, and a scale
  // would overflow if it made up for all of that.
  static constexpr float kFactor = 0x1p32F;

  SwizzledRows<kKeys, round_up(kWidth, 128) / 2> pairs;
  alignas(16) uint32_t scales[kKeys];  // the first part's in the low half

  __device__ void* at(int key, uint32_t column, int key_offset = 0, int column_offset = 0) {
    return pairs.at(key, static_cast<int>(column / 2), key_offset, column_offset / 2);
  }

  // What this lane gives ldmatrix, which then loads each tile of 8 keys for 16 columns, and for the next 16.
  __device__ void* own_row(int column, int column_offset) {
    return at(WarpTeam::rank() % kKeys, column + WarpTeam::rank() / kKeys * 16, 0, column_offset);
  }

  // Both scales of key lane / 4 in a tile of 8, ready for widen().
  __device__ uint32_t key_scales(int tile) const { return raised(scales[8 * tile + WarpTeam::rank() / 4]); }

  // One part's scales of keys 2 * (lane % 4) and the next in a tile of 8, likewise.
  __device__ uint32_t value_scales(int tile, int part) const {
    const uint2 both = reinterpret_cast<const uint2*>(scales + 8 * tile)[WarpTeam::rank() % 4];
    return raised(ptx::prmt(both.x, both.y, part == 0 ? 0x5410 : 0x7632));
  }

  // Two of a word's four codes as BF16s, times two scales.
  __device__ static uint32_t widen(uint32_t codes, int low, int high, uint32_t scales) {
    const uint32_t with_signs = ptx::prmt(codes, 0, 0x8080 + 0x11 * low + 0x1100 * high);
    return times(with_signs << 2 & 0x81FC81FC, scales);
  }

 private:
  __device__ static uint32_t raised(uint32_t scales) { return times(scales, power(126 - 32)); }
};

}  // namespace expertly::gpu
