// Reading the shared memory of another thread block of the cluster. It needs sm_90.
#pragma once

#include <vector_types.h>

#include <cstdint>

namespace expertly::ptx {

// Before a relaxed arrival, publishes this thread's stores to its own block's shared memory. A full release
// would cost a round trip to L2.
__device__ __forceinline__ void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// These take a cluster_address.

// Gives zeros unless `wanted`, with no branch.
__device__ __forceinline__ uint4 load_remote16_if(bool wanted, uint32_t from) {
  uint4 v{};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "r"(from), "r"(uint32_t{wanted})
               : "memory");
  return v;
}

__device__ __forceinline__ float2 load_remote8(uint32_t from) {
  float2 v;
  asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}

}  // namespace expertly::ptx
