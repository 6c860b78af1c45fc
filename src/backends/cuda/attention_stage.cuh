// A KV tile in shared memory, as BF16 entries or as an FP8 cache's codes.
#pragma once

#include "backends/cuda/bf16.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/mma.cuh"
#include "ops/fp8_cache.h"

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
// in order once, at the end. The scales go into the scores and the weights, which are fewer than the codes.
template <int kKeys, int kWidth>
struct CodeStage {
  static constexpr int kColumnsAtOnce = 16 * 32 / kKeys;  // in one ldmatrix

  // Shifted into a BF16, a code reads as 2^-126 of itself; tensor cores take subnormals as they are. The
  // other factor would overflow if it made up for all of that, so it is raised() by less, and sums lack this
  // much.
  static constexpr float kFactor = 0x1p32F;
  __device__ static uint32_t raised(uint32_t pair) { return times(pair, power(126 - 32)); }

  SwizzledRows<kKeys, round_up(kWidth, 128) / 2> pairs;
  alignas(16) uint32_t scales[kKeys];  // the first part's in the low half

  __device__ void* at(int key, uint32_t column, int key_offset = 0, int column_offset = 0) {
    return pairs.at(key, static_cast<int>(column / 2), key_offset, column_offset / 2);
  }

  // What this lane gives ldmatrix, which then loads each tile of 8 keys for 16 columns, and for the next 16.
  __device__ void* own_row(int column, int column_offset) {
    return at(WarpTeam::rank() % kKeys, column + WarpTeam::rank() / kKeys * 16, 0, column_offset);
  }

  // Of the two keys, in a tile of 8, for which a thread has scores and weights.
  __device__ uint2 own_scales(int tile) const {
    return reinterpret_cast<const uint2*>(scales + 8 * tile)[WarpTeam::rank() % 4];
  }

  // Two of a word's four codes as BF16s.
  __device__ static uint32_t widen(uint32_t codes, int low, int high) {
    const uint32_t with_signs = ptx::prmt(codes, 0, 0x8080 + 0x11 * low + 0x1100 * high);
    return with_signs << 2 & 0x81FC81FC;
  }
};

// An entry's scales, and some of its codes, with the bits that encode_entry() gives. Decoding waits for this,
// so a thread takes eight columns at once. A whole warp constructs it.
class EntryEncoder {
 public:
  __device__ EntryEncoder(const KvCache& cache, const bf16* entry) : entry_(entry), split_(cache.split) {
    uint32_t peaks[2] = {0, 0};  // as integers, magnitudes keep their order, and NaN is above infinity
#pragma unroll 1
    for (int col = 8 * WarpTeam::rank(); col < cache.width; col += 8 * 32) {
      float values[8];
      load_bf16x8(entry + col, values);
      uint32_t peak = 0;
#pragma unroll
      for (const float value : values) peak = ::max(peak, __float_as_uint(value) & 0x7FFFFFFF);
#pragma unroll
      for (int part = 0; part < 2; ++part) peaks[part] = ::max(peaks[part], part_of(col) == part ? peak : 0);
    }
    const auto scale_of = [](uint32_t peak) {
      const float amax = __uint_as_float(::min(__reduce_max_sync(kAllLanes, peak), 0x7F800000U));
      return __fmul_rn(fmaxf(amax, 1e-30F), 1 / kE2m5Max);
    };
    scales_ = pack_bf16(scale_of(peaks[0]), scale_of(peaks[1]));
  }

  __device__ uint32_t scales() const { return scales_; }

  __device__ uint2 codes(int col) const {
    const float inverse = 1 / __uint_as_float(part_of(col) == 0 ? scales_ << 16 : scales_ & 0xFFFF0000);
    float values[8];
    load_bf16x8(entry_ + col, values);
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      words[i / 4] |= (E2m5::encode(values[i] * inverse, kE2m5Max) & 255) << i % 4 * 8;
    return {words[0], words[1]};
  }

 private:
  __device__ int part_of(int col) const { return col < split_ ? 0 : 1; }

  const bf16* entry_;
  int split_;
  uint32_t scales_;
};

}  // namespace expertly::gpu
