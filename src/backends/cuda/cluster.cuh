// Thread blocks that write to each other's shared memory, which only code for Hopper does.
#pragma once

#include "backends/ptx/sync.cuh"

namespace expertly::gpu {

struct Cluster {
  static constexpr int kMaxBlocks = 8;

#if __CUDA_ARCH__ >= 900
  __device__ static uint32_t block_rank() { return __clusterRelativeBlockRank(); }
  __device__ static uint32_t size() { return __clusterSizeInBlocks(); }
#else
  __device__ static uint32_t block_rank() { return 0; }
  __device__ static uint32_t size() { return 1; }
#endif
};

// Shared memory that the cluster's blocks fill once. It counts the bytes that arrive, so nobody waits for
// more than its own contents, and a block may exit as soon as it has read them. Blocks send rather than read,
// because small reads of another block's shared memory take a third of decode attention's time.
template <class Contents>
class Inbox {
 public:
  alignas(16) Contents contents;

  // Every thread of the cluster calls this, and then await_opening() before it sends.
  __device__ void open() {
    if (threadIdx.x == 0) {
      const uint32_t barrier = ptx::shared_address(&arrivals_);
      ptx::mbarrier_init_one(barrier);
      ptx::mbarrier_arrive_expect_tx(barrier, sizeof(Contents));
      ptx::fence_mbarrier_init();
    }
    __syncthreads();
    ptx::cluster_arrive_relaxed();
  }

  __device__ static void await_opening() { ptx::cluster_wait(); }

  // Writes one, two or four floats to another block's inbox, at the offset that `to` has in this one.
  template <class Floats>
  __device__ void send(uint32_t block, const void* to, Floats values) const {
    ptx::st_async(ptx::cluster_address(block, to), values, ptx::cluster_address(block, &arrivals_));
  }

  __device__ void await_contents() const {
    for (uint32_t full = 0, tries = 0; full == 0;) {
      full = ptx::mbarrier_try_wait_first(ptx::shared_address(&arrivals_));
      if (++tries == 1U << 26) __trap();  // an error is better than a hung GPU
    }
  }

 private:
  uint64_t arrivals_;
};

}  // namespace expertly::gpu
