// Only Ada, and Blackwell's GeForce and RTX PRO cards, have an FP8 mma.sync. Ampere has none, and on Hopper
// and B200 it is a slow emulation, so these multiply the codes as F16.
#pragma once

#include <cstdint>

namespace expertly::portable {

#if __CUDA_ARCH__ >= 890
constexpr float kFp8Factor = 1;

template <bool kMayBeNan>
__device__ __forceinline__ uint32_t widen(uint32_t codes, int half) {
  uint32_t pairs[2];
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(codes));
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

// 16 rows by 8 tokens by 32 columns of E4M3. The sums are 1 / kFp8Factor of their value.
__device__ __forceinline__ void mma_fp8(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ != 890 && __CUDA_ARCH__ < 1200
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(widen<false>(a[0], half)), "r"(widen<false>(a[1], half)), "r"(widen<false>(a[2], half)),
          "r"(widen<false>(a[3], half)), "r"(widen<true>(b0, half)), "r"(widen<true>(b1, half)));
  }
#else
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

}  // namespace expertly::portable
