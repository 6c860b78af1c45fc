// Four-bit codes to BF16 tensor-core fragments, in registers. Every product of a code and its scale is
// exact in BF16 for the two FP4 formats; INT4's is rounded once.
#pragma once

#include "backends/cuda/ptx.cuh"
#include "formats/weights.h"

namespace expertly::gpu {

// NVFP4 fragments hold 2^-8 of their value, which keeps one multiplication in range.
EX_HD constexpr float expansion_factor(Format format) { return format == Format::nvfp4 ? 256 : 1; }

// One row of one atom.
template <Format kFormat>
class RowExpander {
 public:
  __device__ explicit RowExpander(const uint8_t* scales) {
    if constexpr (kFormat == Format::mxfp4) {
      const uint32_t exponents = __byte_perm(*reinterpret_cast<const uint16_t*>(scales), 0, 0x4140);
      scales_[0] = pair(__vmaxu2(exponents << 7, 0x00400040));  // 2^-127 is subnormal
    } else if constexpr (kFormat == Format::int4) {
      scales_[0] = pair(*reinterpret_cast<const uint32_t*>(scales));
    } else {
      // Shifted into a BF16, an E4M3 reads as 2^-120 of itself. It must become 2^118 of itself.
      const uint32_t four = *reinterpret_cast<const uint32_t*>(scales);
      scales_[0] = pair(__byte_perm(four, 0, 0x4140) << 4) * power<119>() * power<119>();
      scales_[1] = pair(__byte_perm(four, 0, 0x4342) << 4) * power<119>() * power<119>();
    }
  }

  // Columns 8 * nibble + 2 * (lane % 4) and the next, of the group whose word this lane holds.
  __device__ uint32_t expand(uint32_t word, int group, int nibble) const {
    if constexpr (kFormat == Format::int4) {
      const __nv_bfloat162 plus_136 = pair((word >> (4 * nibble) & 0x000F000F) | 0x43004300);
      return word_of((plus_136 - pair(0x43084308)) * both(scales_[0], group));
    } else {
      // The multiplication copies the nibble to bits 15-12, for the sign, and to bits 9-6, for the rest.
      // That reads as 2^-126 of the value.
      const uint32_t bytes = word >> (nibble / 2 * 8);
      const uint32_t copies = nibble % 2 ? (bytes & 0x00F000F0) * 0x104 : (bytes & 0x000F000F) * 0x1040;
      const __nv_bfloat162 tiny = pair(copies & 0x81C081C0);
      if constexpr (kFormat == Format::mxfp4) return word_of(tiny * power<126>() * both(scales_[0], group));
      return word_of(tiny * both(scales_[group], nibble / 2));
    }
  }

 private:
  __device__ static __nv_bfloat162 pair(uint32_t bits) {
    return __nv_bfloat162_raw{static_cast<uint16_t>(bits), static_cast<uint16_t>(bits >> 16)};
  }
  __device__ static __nv_bfloat162 both(__nv_bfloat162 two, int half) {
    return half ? __high2bfloat162(two) : __low2bfloat162(two);
  }

  template <int kExponent>
  __device__ static __nv_bfloat162 power() {
    return pair(0x00800080U * (127 + kExponent));
  }

  __nv_bfloat162 scales_[2];
};

// A warp's 16 rows by 64 columns, from an atom of each of two strips, as four A fragments.
template <Format kFormat>
__device__ __forceinline__ void expand_atoms(const uint8_t* upper, const uint8_t* lower,
                                             uint32_t (&fragments)[4][4]) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
  uint32_t words[4];  // [strip][group]
  load_matrices(words, (lane < 16 ? upper : lower) + lane % 16 * Atom::kGroupBytes);
#pragma unroll
  for (int strip = 0; strip < 2; ++strip) {
    const RowExpander<kFormat> row((strip ? lower : upper) + Atom::kCodeBytes +
                                   lane / 4 * Atom::row_scale_bytes(kFormat));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      fragments[i / 2][i % 2 * 2 + strip] = row.expand(words[2 * strip + i / 4], i / 4, i % 4);
  }
}

}  // namespace expertly::gpu
