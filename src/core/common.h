// The few things that host code and kernels both need everywhere.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define EX_HD __host__ __device__ __forceinline__
#else
#define EX_HD inline
#endif

#ifdef __CUDA_ARCH__
#define EX_UNROLL _Pragma("unroll")
#define EX_ROLLED _Pragma("unroll 1")
#else
#define EX_UNROLL
#define EX_ROLLED
#endif

namespace expertly {

template <class T, class U>
EX_HD constexpr auto ceil_div(T value, U step) {
  return (value + step - 1) / step;
}

template <class T, class U>
EX_HD constexpr auto round_up(T value, U step) {
  return ceil_div(value, step) * step;
}

// By value, unlike std::min and std::max, so that kernels may pass constexpr variables.
// They hide the intrinsics of the same names, which kernels call as ::min and ::max.
template <class T>
EX_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EX_HD constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// The splitmix64 finaliser: every input bit reaches every output bit.
EX_HD constexpr uint64_t mix_bits(uint64_t x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

}  // namespace expertly
