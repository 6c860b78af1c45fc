// Four-bit codes to BF16 tensor-core fragments, in registers. Every product of a code and its scale is
// exact in BF16 for the two FP4 formats; INT4's is rounded once.
#pragma once

#include "backends/cuda/ptx.cuh"
#include "formats/weights.h"

namespace expertly::gpu {

// NVFP4 fragments hold 2^-8 of their value, which keeps one multiplication in range.
EX_HD constexpr float expansion_factor(Format format) { return format == Format::nvfp4 ? 256 : 1; }

// A thread's share of a warp's 16 rows by 64 columns: an atom from each of two strips.
template <Format kFormat>
class PackedAtoms {
 public:
  __device__ __forceinline__ void load(const uint8_t* upper, int strip_bytes, int lane) {
    load_matrices(words_, upper + lane / 16 * strip_bytes + lane % 16 * Atom::kGroupBytes);
    using RowScales = std::conditional_t<kFormat == Format::mxfp4, uint16_t, uint32_t>;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      scales_[strip] =
          reinterpret_cast<const RowScales*>(upper + strip * strip_bytes + Atom::kCodeBytes)[lane / 4];
    }
  }

  // Four A fragments, of 16 columns each.
  __device__ __forceinline__ void expand(uint32_t (&fragments)[4][4]) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments[i / 2][i % 2 * 2 + strip] =
            times(pair_of(words_[2 * strip + i / 4], i % 4), scale_of(scales_[strip], i / 2));
      }
    }
  }

 private:
  // Every value here is two BF16s in a word. Adding -0 changes nothing, and sm_80 has no plain product.
  __device__ static uint32_t fused(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  __device__ static uint32_t times(uint32_t a, uint32_t b) { return fused(a, b, 0x80008000); }
  __device__ static constexpr uint32_t power(int exponent) { return 0x00800080U * (127 + exponent); }

  // Columns 8 * nibble + 2 * (lane % 4) and the next, unscaled. NVFP4's come out as 2^-126 of themselves.
  __device__ static uint32_t pair_of(uint32_t word, int nibble) {
    if constexpr (kFormat == Format::int4) {
      return fused((word >> (4 * nibble) & 0x000F000F) | power(7), power(0),
                   0xC308C308);  // (128 + code) - 136
    } else {
      // The multiplication copies the nibble to bits 15-12, for the sign, and to bits 9-6, for the rest.
      const uint32_t bytes = word >> (nibble / 2 * 8);
      const uint32_t copies = nibble % 2 ? (bytes & 0x00F000F0) * 0x104 : (bytes & 0x000F000F) * 0x1040;
      return kFormat == Format::mxfp4 ? times(copies & 0x81C081C0, power(126)) : copies & 0x81C081C0;
    }
  }

  // The scale of the atom's columns from 16 * step on, in both halves.
  __device__ static uint32_t scale_of(uint32_t row_scales, int step) {
    if constexpr (kFormat == Format::int4) {
      return both(row_scales, step / 2);
    } else if constexpr (kFormat == Format::mxfp4) {
      return both(__vmaxu2(__byte_perm(row_scales, 0, 0x4140) << 7, 0x00400040),
                  step / 2);  // 2^-127 is subnormal
    } else {
      // Shifted into a BF16, an E4M3 reads as 2^-120 of itself. It must become 2^118 of itself.
      return both(
          times(times(__byte_perm(row_scales, 0, step / 2 ? 0x4342 : 0x4140) << 4, power(119)), power(119)),
          step % 2);
    }
  }

  __device__ static uint32_t both(uint32_t pair, int half) {
    return __byte_perm(pair, 0, half ? 0x3232 : 0x1010);
  }

  uint32_t words_[4];  // [strip][group]
  uint32_t scales_[2];
};

}  // namespace expertly::gpu
