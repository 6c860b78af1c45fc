// BF16 values packed in words, and in aligned runs of eight.
#pragma once

#include <cuda_bf16.h>

#include "backends/ptx/registers.cuh"
#include "formats/numbers.h"

namespace expertly::gpu {

__device__ __forceinline__ uint32_t word_of(__nv_bfloat162 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  return word_of(__floats2bfloat162_rn(low, high));
}

// Multiplies two pairs. Adding -0 changes nothing, and sm_80 has no plain multiplication.
__device__ __forceinline__ uint32_t times(uint32_t a, uint32_t b) {
  return ptx::fma_bf16x2(a, b, 0x80008000);
}

// A power of two, in both halves.
__device__ constexpr uint32_t power(int exponent) { return 0x00800080U * (127 + exponent); }

// Reads eight BF16 values in one access, so `from` must be aligned to 16 bytes.
__device__ __forceinline__ void load_bf16x8(const bf16* from, float* values) {
  const uint4 packed = *reinterpret_cast<const uint4*>(from);
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = __uint_as_float(words[i] << 16);
    values[2 * i + 1] = __uint_as_float(words[i] & 0xFFFF0000);
  }
}

__device__ __forceinline__ void store_bf16x8(bf16* to, const float (&v)[8]) {
  *reinterpret_cast<uint4*>(to) = {pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]),
                                   pack_bf16(v[6], v[7])};
}

__device__ __forceinline__ float nearest_bf16(float value) {
  return __bfloat162float(__float2bfloat16(value));
}

}  // namespace expertly::gpu
