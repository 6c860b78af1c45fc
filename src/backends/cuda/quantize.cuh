#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/ptx.cuh"
#include "backends/cuda/teams.cuh"

namespace expertly::gpu {

constexpr int kQuantizeLanes = 8;

struct Quantized {
  uint4 codes;
  float scale;
};

// Eight lanes quantise 128 activations, 16 each. All paths round here, so all of them agree.
__device__ __forceinline__ Quantized quantize_group(const bf16* own, bool valid) {
  float values[16] = {};
  if (valid) {
    load_bf16x8(own, values);
    load_bf16x8(own + 8, values + 8);
  }
  float amax = 1e-20F;
#pragma unroll
  for (const float value : values) amax = fmaxf(amax, fabsf(value));
  amax = max_of_lanes<kQuantizeLanes>(amax);

  const float inverse = kE4m3Max / amax;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* four = values + 4 * i;
    words[i] =
        __nv_fp8x4_e4m3(float4{four[0] * inverse, four[1] * inverse, four[2] * inverse, four[3] * inverse})
            .__x;
  }
  return {{words[0], words[1], words[2], words[3]}, amax * (1 / kE4m3Max)};
}

// Two lanes' 32 codes, in the order of a NibbleGroup's words: the even lane ends up with columns 0, 8, 16,
// 24, 2, 10 and so on, and the odd lane with the odd columns.
__device__ __forceinline__ uint4 in_atom_order(uint4 codes) {
  const bool odd = threadIdx.x % 2;
  // Each eight columns give four bytes to each lane.
  const auto take = [](uint32_t low, uint32_t high, bool odd_columns) {
    return __byte_perm(low, high, odd_columns ? 0x7531 : 0x6420);
  };
  const uint32_t own[2] = {take(codes.x, codes.y, odd), take(codes.z, codes.w, odd)};
  const uint32_t other[2] = {__shfl_xor_sync(kAllLanes, take(codes.x, codes.y, !odd), 1),
                             __shfl_xor_sync(kAllLanes, take(codes.z, codes.w, !odd), 1)};
  uint32_t words[4];
#pragma unroll
  for (uint32_t i = 0; i < 4; ++i) {
    const uint32_t own_pair = __byte_perm(own[0], own[1], 0x40 + 0x11 * i);
    const uint32_t other_pair = __byte_perm(other[0], other[1], 0x40 + 0x11 * i);
    words[i] = __byte_perm(own_pair, other_pair, odd ? 0x1054 : 0x5410);
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace expertly::gpu
