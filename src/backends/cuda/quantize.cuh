// Rounds BF16 activations to E4M3, with a scale for each 128 columns.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/bf16.cuh"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/teams.cuh"

namespace expertly::gpu {

constexpr int kQuantizeLanes = 8;  // that share a scale

constexpr float kMinAmax = 1e-20F;  // keeps the inverse scale of a row of zeros finite

// The scale of 128 activations. All paths round here, so all of them agree.
struct Fp8Scale {
  float value, inverse;

  __device__ explicit Fp8Scale(float amax) : value(amax * (1 / kE4m3Max)), inverse(largest_over(amax)) {}

  __device__ uint32_t round_four(const float* x) const {
    return __nv_fp8x4_e4m3(float4{x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse}).__x;
  }

 private:
  // A division's own steps and result, without its branch for extreme exponents, which no amax has.
  __device__ static float largest_over(float amax) {
    const float guess = ptx::rcp_approx(amax);
    const float reciprocal = fmaf(guess, fmaf(-amax, guess, 1), guess);
    const float quotient = __fmul_rn(reciprocal, kE4m3Max);
    return fmaf(reciprocal, fmaf(-amax, quotient, kE4m3Max), quotient);
  }
};

// The largest magnitude that kLanes lanes have, in kPairs pairs of BF16 each. It is at least kMinAmax.
template <int kLanes, int kPairs>
__device__ __forceinline__ float amax_of(const uint32_t* words) {
  const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(words);
  __nv_bfloat162 largest = __habs2(pairs[0]);
#pragma unroll
  for (int i = 1; i < kPairs; ++i) largest = __hmax2(largest, __habs2(pairs[i]));
  return max_of_lanes<kLanes>(fmaxf(fmaxf(__low2float(largest), __high2float(largest)), kMinAmax));
}

// Calls use(i, codes) for each four of a lane's BF16 values, and returns the scale that kLanes lanes share.
template <int kLanes, int kRuns, class Use>
__device__ __forceinline__ float quantize_runs(const uint4 (&runs)[kRuns], const Use& use) {
  const Fp8Scale scale(amax_of<kLanes, 4 * kRuns>(&runs[0].x));
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    float values[8];
    load_bf16x8(reinterpret_cast<const bf16*>(runs + run), values);
    use(2 * run, scale.round_four(values));
    use(2 * run + 1, scale.round_four(values + 4));
  }
  return scale.value;
}

struct Quantized {
  uint4 codes;
  float scale;
};

// Eight lanes quantise 128 activations, 16 each.
__device__ __forceinline__ Quantized quantize_sixteen(const uint4 (&runs)[2]) {
  Quantized result;
  result.scale =
      quantize_runs<kQuantizeLanes>(runs, [&](int i, uint32_t codes) { (&result.codes.x)[i] = codes; });
  return result;
}

__device__ __forceinline__ Quantized quantize_group(const bf16* own, bool valid) {
  uint4 runs[2] = {};
  if (valid) {
    runs[0] = reinterpret_cast<const uint4*>(own)[0];
    runs[1] = reinterpret_cast<const uint4*>(own)[1];
  }
  return quantize_sixteen(runs);
}

struct QuantizedEight {
  uint2 codes;
  float scale;
};

// The same by sixteen lanes, which have eight values each.
__device__ __forceinline__ QuantizedEight quantize_eight(uint4 packed) {
  QuantizedEight result;
  result.scale = quantize_runs<2 * kQuantizeLanes>(
      {packed}, [&](int i, uint32_t codes) { (&result.codes.x)[i] = codes; });
  return result;
}

// Stores the FP8 copy of a thread's kCount neighbouring outputs, which begin at `index`. The values must be
// BF16s. max_of(value) reduces over the threads that share a scale, so all of those must call.
template <int kCount, class Max>
__device__ __forceinline__ void store_rounded(const QuantizeOp& op, int64_t index,
                                              const float (&values)[kCount], const Max& max_of,
                                              bool wanted = true) {
  float amax = kMinAmax, padded[round_up(kCount, 4)] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) amax = fmaxf(amax, fabsf(padded[i] = values[i]));
  const Fp8Scale scale(max_of(amax));
  using Codes = std::conditional_t<kCount == 1, uint8_t, std::conditional_t<kCount == 4, uint32_t, uint64_t>>;
  Codes codes = scale.round_four(padded);
  if constexpr (kCount == 8) codes |= uint64_t{scale.round_four(padded + 4)} << 32;
  if (wanted) *reinterpret_cast<Codes*>(op.codes + index) = codes;
  if (wanted && index % kScaleBlock == 0) op.scales[static_cast<uint64_t>(index) / kScaleBlock] = scale.value;
}

// Shuffles two lanes' 32 codes into the order of a NibbleGroup's words: the even lane ends up with columns 0,
// 8, 16, 24, 2, 10 and so on, and the odd lane with the odd columns.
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
