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

}  // namespace expertly::gpu
