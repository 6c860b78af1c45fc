// Accesses whose lines leave the cache first, for data that is not read again soon. The stores are CUDA's
// __stcs, which clang's headers lack.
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

__device__ __forceinline__ void store_streaming(uint4* to, const uint4& v) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// What an access with no policy has. PTX's evict_normal is not that, and slows a stream by up to a tenth.
__device__ __forceinline__ uint64_t default_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  return policy;
}

// As cp_async16 in memory.cuh.
__device__ __forceinline__ void cp_async16_streaming(uint32_t to, const void* from, bool valid,
                                                     uint64_t policy = evict_first_policy()) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

// As bulk_prefetch_l2 in memory.cuh.
__device__ __forceinline__ void bulk_prefetch_streaming(const void* global, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global), "r"(bytes),
               "l"(evict_first_policy()));
#endif
}

}  // namespace expertly::ptx
