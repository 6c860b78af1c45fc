// Hopper's tensor memory accelerator. One thread asks for a box of a tensor, by the coordinates of its first
// element, innermost first. The bytes count on the mbarrier `full`, and what lies outside the tensor, before
// it or after it, arrives as zeros.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace expertly::ptx {

// The L2 policies that createpolicy would make.
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define EX_TMA_LOAD(AXES) "cp.async.bulk.tensor." #AXES ".shared::cluster.global.mbarrier::complete_tx::bytes"

__device__ __forceinline__ void tma_load_2d(uint32_t to, const CUtensorMap& map, int x, int y,
                                            uint32_t full) {
  asm volatile(EX_TMA_LOAD(2d) " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(full)
               : "memory");
}

__device__ __forceinline__ void tma_load_3d(uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                            uint32_t full) {
  asm volatile(EX_TMA_LOAD(3d) " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(x), "r"(y),
               "r"(z), "r"(full)
               : "memory");
}

__device__ __forceinline__ void tma_load_3d(uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                            uint32_t full, uint64_t policy) {
  asm volatile(EX_TMA_LOAD(3d) ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(full), "l"(policy)
               : "memory");
}

// Multicasts to both blocks of a cluster of two. `to` and `full` name the same places in each.
__device__ __forceinline__ void tma_load_3d_for_pair(uint32_t to, const CUtensorMap& map, int x, int y, int z,
                                                     uint32_t full) {
  asm volatile(EX_TMA_LOAD(3d) ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(full), "h"(uint16_t{3})
               : "memory");
}

__device__ __forceinline__ void tma_load_5d(uint32_t to, const CUtensorMap& map, int x, int y, int z, int v,
                                            int w, uint32_t full, uint64_t policy) {
  asm volatile(EX_TMA_LOAD(5d) ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(v), "r"(w), "r"(full), "l"(policy)
               : "memory");
}

#undef EX_TMA_LOAD

// Tells a block that multicasts to this one that a stage is free. `barrier` is a cluster_address.
__device__ __forceinline__ void mbarrier_arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Starts to store a box, as a group of its own. What lies outside the tensor is left out.
__device__ __forceinline__ void tma_store_4d(const CUtensorMap& map, int x, int y, int z, int w,
                                             uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
      : "memory");
}

// Waits until at most kPending of this thread's stores have yet to read their shared memory.
template <int kPending>
__device__ __forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// These bring a box into L2 only.
__device__ __forceinline__ void tma_prefetch_3d(const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(z)
               : "memory");
}

__device__ __forceinline__ void tma_prefetch_5d(const CUtensorMap& map, int x, int y, int z, int v, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z), "r"(v), "r"(w)
               : "memory");
}

}  // namespace expertly::ptx
