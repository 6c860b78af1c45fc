// Stores whose lines leave the cache first, for data that is not read again soon. They are CUDA's __stcs,
// which clang's headers lack.
#pragma once

#include <vector_types.h>

#include <cstdint>

namespace expertly::ptx {

__device__ __forceinline__ void store_streaming(float4* to, const float4& v, bool wanted = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.cs.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(uint32_t{wanted})
      : "memory");
}

__device__ __forceinline__ void store_streaming(uint2* to, const uint2& v) {
  asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(v.x), "r"(v.y) : "memory");
}

}  // namespace expertly::ptx
