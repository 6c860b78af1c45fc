// Instructions on registers alone, and hints to the compiler. All inline PTX is in this folder; where
// libcu++'s cuda::ptx has an instruction, the kernels may use that instead.
#pragma once

#include <cstdint>

namespace expertly::ptx {

// PTX addresses shared memory with 32 bits.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hides how a value came about, so that the compiler keeps it in a register rather than working it out again.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t* fragments) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(fragments[i])::"memory");
}

// base + index in one instruction, which the compiler cannot hoist out of a loop into more registers.
__device__ __forceinline__ const uint4* offset_by(const uint4* base, uint32_t index) {
  const uint4* sum;
  asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(sum) : "r"(index), "l"(base));
  return sum;
}

// Approximates 1 / x, and flushes subnormal numbers to zero.
__device__ __forceinline__ float rcp_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Approximates 2^x, and flushes subnormal results to zero.
__device__ __forceinline__ float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Approximates 1 / (1 + 2^x).
__device__ __forceinline__ float rcp_one_plus_exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The smaller of the two, or NaN if either is.
__device__ __forceinline__ float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Permutes bytes like __byte_perm, but spends no instruction on clearing the selector's spare bits.
__device__ __forceinline__ uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// a * b + c, where each word is two BF16 values.
__device__ __forceinline__ uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Converts four E4M3 codes to two pairs of F16. It needs sm_89 or later.
__device__ __forceinline__ void e4m3x4_to_f16x2(uint32_t (&pairs)[2], uint32_t codes) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(codes));
}

// On Hopper, a warpgroup may give registers back to the SM, for another to take. All its threads must call.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace expertly::ptx
