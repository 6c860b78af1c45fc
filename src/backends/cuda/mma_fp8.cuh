// Only Ada, and Blackwell's GeForce and RTX PRO cards, have an FP8 mma.sync. Ampere has none, and on Hopper
// and B200 it is a slow emulation, so these multiply the codes as F16.
#pragma once

#include "backends/ptx/mma.cuh"

namespace expertly::portable {

#if __CUDA_ARCH__ >= 890
constexpr float kFp8Factor = 1;

template <bool kMayBeNan>
__device__ __forceinline__ uint32_t widen(uint32_t codes, int half) {
  uint32_t pairs[2];
  ptx::e4m3x4_to_f16x2(pairs, codes);
  return pairs[half];
}
#else
constexpr float kFp8Factor = 0x1p16F;  // each code is widened to exactly 2^-8 of its value

template <bool kMayBeNan>
__device__ __forceinline__ uint32_t widen(uint32_t codes, int half) {
  codes <<= 8 * half;
  const uint32_t pair = (codes & 0x80008000) | (codes >> 1 & 0x3F803F80);
  // Only a NaN's seven ones carry into the exponent's top bit.
  return kMayBeNan ? pair | ((pair + 0x00800080) & 0x40004000) : pair;
}
#endif

// Multiplies 16 rows by 8 tokens over 32 columns of E4M3. The sums come out as 1 / kFp8Factor of their value.
__device__ __forceinline__ void mma_fp8(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ != 890 && __CUDA_ARCH__ < 1200
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t wide[4] = {widen<false>(a[0], half), widen<false>(a[1], half), widen<false>(a[2], half),
                              widen<false>(a[3], half)};
    ptx::mma_f16(sum, wide, widen<true>(b0, half), widen<true>(b1, half));
  }
#else
  ptx::mma_e4m3(sum, a, b0, b1);
#endif
}

}  // namespace expertly::portable
