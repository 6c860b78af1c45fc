// Dequantises four-bit codes to tensor-core fragments, in registers. A code times its scale is exact in BF16
// for the two FP4 formats, and rounded once for INT4.
#pragma once

#include "backends/cuda/bf16.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/mma.cuh"
#include "formats/weights.h"

namespace expertly::gpu {

// NVFP4 fragments hold 2^-8 of their value, which keeps one multiplication in range.
EX_HD constexpr float expansion_factor(Format format) { return format == Format::nvfp4 ? 256 : 1; }

// A thread's share of a warp's 16 rows by 64 columns: an atom from each of two strips.
template <Format kFormat>
class PackedAtoms {
 public:
  __device__ __forceinline__ void load(const uint8_t* upper, int strip_bytes, int lane) {
    ptx::ldmatrix(words_, upper + lane / 16 * strip_bytes + lane % 16 * Atom::kGroupBytes);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      scales_[strip] =
          reinterpret_cast<const RowScales*>(upper + strip * strip_bytes + Atom::kCodeBytes)[lane / 4];
    }
  }

  // The same from global memory, `offset` bytes into each strip.
  __device__ __forceinline__ void fetch(const uint8_t* const (&strips)[2], int offset, int lane) {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const auto* codes = reinterpret_cast<const uint32_t*>(strips[strip] + offset);
      words_[2 * strip] = __ldcs(codes + lane);
      words_[2 * strip + 1] = __ldcs(codes + 32 + lane);
      scales_[strip] = __ldcs(reinterpret_cast<const RowScales*>(codes + 64) + lane / 4);
    }
  }

  // Makes four A fragments, of 16 columns each. MXFP4 saves a multiplication if it has no large_scales().
  template <bool kSmallScales = false>
  __device__ __forceinline__ void expand(uint32_t (&fragments)[4][4]) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t pair = pair_of(words_[2 * strip + i / 4], i % 4);
        if (kFormat == Format::mxfp4 && !kSmallScales) pair = times(pair, power(126));
        fragments[i / 2][i % 2 * 2 + strip] = times(pair, scale_of<kSmallScales>(scales_[strip], i / 2));
      }
    }
  }

  // The same for NVFP4, where scales(strip, group) gives a group's two scales from widen_scales().
  template <class Scales>
  __device__ __forceinline__ void expand(uint32_t (&fragments)[4][4], const Scales& scales) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int strip = word % 2, group = word / 2;
      const uint32_t two = scales(strip, group);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragments[2 * group + i / 2][i % 2 * 2 + strip] =
            times(pair_of(words_[2 * strip + group], i), both(two, i / 2));
    }
  }

  // Shifted into a BF16, an E4M3 reads as 2^-120 of itself. It must become 2^118 of itself.
  __device__ static uint32_t widen_scales(uint32_t row_scales, int group) {
    return times(times(__byte_perm(row_scales, 0, group ? 0x4342 : 0x4140) << 4, power(119)), power(119));
  }

  // Not 0 if an MXFP4 scale is 2 or more.
  __device__ __forceinline__ uint32_t large_scales() const { return (scales_[0] | scales_[1]) & 0x8080; }

  // MXFP4's scale byte for one of a row's two groups.
  __device__ __forceinline__ int exponent(int strip, int group) const {
    return static_cast<int>(group ? scales_[strip] >> 8 : scales_[strip] & 255);
  }

  // Makes two E4M3 A fragments, of 32 columns each in the order of in_atom_order(). They hold 2^(133 -
  // largest) of their value: exactly, unless a group's scale is under 2^-11 of the largest.
  __device__ __forceinline__ void expand_to_e4m3(const int (&largest)[2], uint32_t (&fragments)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int strip = i / 2;
      // The eight magnitudes as a table of bytes, with the scale in their exponents.
      const uint32_t offset = ::max(exponent(strip, i % 2) + (12 - largest[strip]), 0);
      const uint32_t low = offset * 0x08080800 + 0x0C080000;
      const uint32_t high = offset * 0x08080808 + 0x1C181410;
      const uint32_t magnitudes = words_[i] & 0x77777777;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t signs = ptx::prmt(words_[i] << 4, words_[i], half ? 0x7362 : 0x5140);
        fragments[i % 2][2 * half + strip] =
            ptx::prmt(low, high, magnitudes >> (16 * half)) | (signs & 0x80808080);
      }
    }
  }

 private:
  using RowScales = std::conditional_t<kFormat == Format::mxfp4, uint16_t, uint32_t>;

  // Columns 8 * nibble + 2 * (lane % 4) and the next, unscaled. FP4's come out as 2^-126 of themselves.
  __device__ static uint32_t pair_of(uint32_t word, int nibble) {
    if constexpr (kFormat == Format::int4) {
      return ptx::fma_bf16x2((word >> (4 * nibble) & 0x000F000F) | power(7), power(0),
                             0xC308C308);  // (128 + code) - 136
    } else {
      // Unless the rotation is hidden, the compiler spends one more instruction on a shift.
      if (nibble == 2) return ScatteredWord::pair(__funnelshift_l(word, word, 6), 0);
      if (nibble == 3) return ScatteredWord::pair((__funnelshift_l(word, word, 6) & 0x001B001B) * 0x1084, 0);
      return ScatteredWord::pair(word, nibble);
    }
  }

  // The scale of the atom's columns from 16 * fragment on, in both halves.
  template <bool kSmallScales>
  __device__ static uint32_t scale_of(uint32_t row_scales, int fragment) {
    if constexpr (kFormat == Format::int4) {
      return both(row_scales, fragment / 2);
    } else if constexpr (kSmallScales) {
      return both(__byte_perm(row_scales, 0, 0x4140) * 128 + power(-1), fragment / 2);  // 2^126 of itself
    } else if constexpr (kFormat == Format::mxfp4) {
      return both(__vmaxu2(__byte_perm(row_scales, 0, 0x4140) << 7, 0x00400040),
                  fragment / 2);  // 2^-127 is subnormal
    } else {
      return both(widen_scales(row_scales, fragment / 2), fragment % 2);
    }
  }

  __device__ static uint32_t both(uint32_t pair, int half) {
    const auto values = reinterpret_cast<const __nv_bfloat162&>(pair);
    return word_of(half ? __high2bfloat162(values) : __low2bfloat162(values));
  }

  uint32_t words_[4];  // [strip][group]
  uint32_t scales_[2];
};

// The NVFP4 scales of two blocks. A row's four lanes need the same ones, so each widens a quarter.
class QuadScales {
 public:
  __device__ __forceinline__ void load(const uint8_t* upper, int strip_bytes, int lane) {
    const uint8_t* atom = upper + lane % 2 * strip_bytes + lane / 2 % 2 * Atom::bytes(Format::nvfp4);
    const uint32_t own = reinterpret_cast<const uint32_t*>(atom + Atom::kCodeBytes)[lane / 4];
#pragma unroll
    for (int group = 0; group < 2; ++group)
      own_[group] = PackedAtoms<Format::nvfp4>::widen_scales(own, group);
  }

  __device__ __forceinline__ auto of(int block) const {
    return [this, block](int strip, int group) {
      return __shfl_sync(kAllLanes, own_[group], 2 * block + strip, 4);
    };
  }

 private:
  uint32_t own_[2];
};

// Whether MXFP4 may expand the short way, given a lane's large_scales().
struct WarpHasSmallScales {
  __device__ bool operator()(uint32_t large_scales) const {
    return !__any_sync(kAllLanes, large_scales != 0);
  }
};

// Calls use(block, fragments) for each of a warp's next blocks of 64 columns. kByQuads saves NVFP4 an eighth
// of its instructions, and delays its first fragments.
template <Format kFormat, int kBlocks, bool kByQuads = false, class Use, class Small = WarpHasSmallScales>
__device__ __forceinline__ void expand_blocks(const uint8_t* upper, int strip_bytes, int lane, const Use& use,
                                              const Small& has_small_scales = {}) {
  PackedAtoms<kFormat> packed[kBlocks];
  constexpr bool kSharesScales = kByQuads && kFormat == Format::nvfp4 && kBlocks % 2 == 0;
  QuadScales scales[ceil_div(kBlocks, 2)];
  uint32_t large_scales = 0;
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (kSharesScales && block % 2 == 0)
      scales[block / 2].load(upper + block * Atom::bytes(kFormat), strip_bytes, lane);
    packed[block].load(upper + block * Atom::bytes(kFormat), strip_bytes, lane);
    large_scales |= packed[block].large_scales();
  }
  const auto expand_all = [&]<bool kSmallScales> {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t fragments[4][4];
      if constexpr (kSharesScales) {
        packed[block].expand(fragments, scales[block / 2].of(block % 2));
      } else {
        packed[block].template expand<kSmallScales>(fragments);
      }
      use(block, fragments);
    }
  };
  if constexpr (kFormat == Format::mxfp4) {
    if (has_small_scales(large_scales)) return expand_all.template operator()<true>();
  }
  expand_all.template operator()<false>();
}

// It cannot be known until all of the block's codes and scales have been loaded.
__device__ __forceinline__ uint32_t word_of_each_strip(const uint32_t (&fragments)[4][4]) {
  return fragments[0][0] | fragments[0][1];
}

// Multiplies one expanded block of 64 columns by 8 tokens, and adds that to `sums`. own_piece(half) is this
// lane's row for ldmatrix, in that half of the columns.
template <class OwnPiece>
__device__ __forceinline__ void multiply_block(float (&sums)[4], const uint32_t (&fragments)[4][4],
                                               const OwnPiece& own_piece) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t x[4];
    ptx::ldmatrix(x, own_piece(half));
    ptx::mma_bf16(sums, fragments[2 * half], x[0], x[1]);
    ptx::mma_bf16(sums, fragments[2 * half + 1], x[2], x[3]);
  }
}

// The largest MXFP4 scale byte so far in each of a thread's two rows. Their sums are in units of it, so a
// block's partial sums need only the tokens' scales.
struct RowExponents {
  int largest[2] = {1, 1};

  template <int kSums>
  __device__ __forceinline__ void raise(const PackedAtoms<Format::mxfp4> (&atoms)[2], float* sums) {
    int next[2] = {largest[0], largest[1]};
#pragma unroll
    for (int i = 0; i < 8; ++i) next[i % 2] = ::max(next[i % 2], atoms[i / 4].exponent(i % 2, i / 2 % 2));
    if (!__any_sync(kAllLanes, next[0] != largest[0] || next[1] != largest[1])) return;
    scale<kSums>(sums, [&](int row) { return power_of_two(::max(127 + largest[row] - next[row], 0)); });
    largest[0] = next[0];
    largest[1] = next[1];
  }

  template <int kSums>
  __device__ __forceinline__ void restore(float* sums) const {
    scale<kSums>(sums, [&](int row) { return power_of_two(largest[row]) / 64; });
  }

 private:
  __device__ static float power_of_two(int biased) { return __int_as_float(biased << 23); }

  template <int kSums, class Factor>
  __device__ __forceinline__ static void scale(float* sums, const Factor& factor) {
    const float factors[2] = {factor(0), factor(1)};
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] *= factors[i / 2 % 2];
  }
};

}  // namespace expertly::gpu
