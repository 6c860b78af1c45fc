// Thread blocks that write to each other's shared memory, which only code for Hopper does.
#pragma once

#include "backends/cuda/ptx.cuh"

namespace expertly::gpu {

struct Cluster {
  static constexpr int kMaxBlocks = 8;

#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t rank() { return __clusterRelativeBlockRank(); }
  __device__ static uint32_t size() { return __clusterSizeInBlocks(); }
#else
  __device__ static uint32_t rank() { return 0; }
  __device__ static uint32_t size() { return 1; }
#endif
};

// Shared memory that the cluster's blocks fill once. It counts the bytes that arrive, so nobody waits for
// more than its own contents, and a block may exit as soon as it has read them.
template <class Contents>
class Inbox {
 public:
  alignas(16) Contents contents;

  // Every thread of the cluster calls this, and then await_opening() before it sends.
  __device__ void open() {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&arrivals_)),
          "n"(sizeof(Contents))
          : "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ static void await_opening() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  // `place` is in this block's contents, and stands for the same in that block's.
  __device__ void send(uint32_t block, const void* place, float value) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     in_block(block, place)),
                 "f"(value), "r"(in_block(block, &arrivals_))
                 : "memory");
  }

  __device__ void send(uint32_t block, const void* place, float2 values) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                     in_block(block, place)),
                 "f"(values.x), "f"(values.y), "r"(in_block(block, &arrivals_))
                 : "memory");
  }

  __device__ void send(uint32_t block, const void* place, float4 values) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            in_block(block, place)),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(in_block(block, &arrivals_))
        : "memory");
  }

  __device__ void await_contents() const {
    for (uint32_t full = 0, tries = 0; full == 0;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                   : "=r"(full)
                   : "r"(shared_address(&arrivals_))
                   : "memory");
      if (++tries == 1U << 26) __trap();  // an error is better than a hung GPU
    }
  }

 private:
  __device__ static uint32_t in_block(uint32_t block, const void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
    return address;
  }

  uint64_t arrivals_;
};

}  // namespace expertly::gpu
