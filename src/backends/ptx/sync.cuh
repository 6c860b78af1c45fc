// Synchronisation between kernels, between warps and within a cluster. All but the named barriers need sm_90.
#pragma once

#include <type_traits>

#include "backends/ptx/registers.cuh"

namespace expertly::ptx {

// Waits until the kernels before this one have finished. On older cards, they have before it starts.
__device__ __forceinline__ void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every thread block has called this or exited.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// A barrier of kThreads threads. Each kernel lists its ids in one enum, so that none is used twice; 0 is
// __syncthreads'. `index` picks among consecutive ids, as for one barrier in each warpgroup.
template <int kThreads, class Id>
  requires std::is_enum_v<Id>
__device__ __forceinline__ void named_barrier_sync(Id id, int index = 0) {
  asm volatile("bar.sync %0, %1;" ::"r"(static_cast<int>(id) + index), "n"(kThreads) : "memory");
}

// The same for a number of threads that is known only at run time.
template <class Id>
  requires std::is_enum_v<Id>
__device__ __forceinline__ void named_barrier_sync_among(Id id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(static_cast<int>(id)), "r"(threads) : "memory");
}

// Counts towards a named barrier without waiting for it.
template <int kThreads, class Id>
  requires std::is_enum_v<Id>
__device__ __forceinline__ void named_barrier_arrive(Id id, int index = 0) {
  asm volatile("bar.arrive %0, %1;" ::"r"(static_cast<int>(id) + index), "n"(kThreads) : "memory");
}

// An mbarrier is named by its address in shared memory. Its phase ends when all arrivals, and all the bytes
// that it was told to expect, have come.

// Sets an mbarrier up for one arrival.
__device__ __forceinline__ void mbarrier_init_one(uint32_t barrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void mbarrier_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// An arrival that needs no branch.
__device__ __forceinline__ void mbarrier_arrive_if(bool wanted, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(barrier),
      "r"(uint32_t{wanted})
      : "memory");
}

// Waits for a while, and returns 1 if the mbarrier's first phase has ended.
__device__ __forceinline__ uint32_t mbarrier_try_wait_first(uint32_t barrier) {
  uint32_t ended;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
               : "=r"(ended)
               : "r"(barrier)
               : "memory");
  return ended;
}

// Publishes new mbarriers to the cluster, for those who pass the next cluster barrier.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A relaxed arrival does not wait for this thread's earlier stores.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The address, in another block of the cluster, of what `own` points to in this block's shared memory.
__device__ __forceinline__ uint32_t cluster_address(uint32_t block, const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

// Stores to a cluster_address, and counts the bytes on an mbarrier in the same block.
__device__ __forceinline__ void st_async(uint32_t to, float value, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
               "f"(value), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void st_async(uint32_t to, float2 values, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(to),
               "f"(values.x), "f"(values.y), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void st_async(uint32_t to, float4 values, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

}  // namespace expertly::ptx
