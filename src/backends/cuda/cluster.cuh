// Thread blocks that read each other's shared memory. Before sm_90, a cluster is one block.
#pragma once

#include <cstdint>

namespace expertly::gpu {

struct Cluster {
  static constexpr int kMostBlocks = 8;

#if __CUDA_ARCH__ >= 900
  __device__ static int rank() { return static_cast<int>(__clusterRelativeBlockRank()); }
  __device__ static int size() { return static_cast<int>(__clusterSizeInBlocks()); }

  // Each may then read what the others wrote to their own shared memory. A plain cluster barrier would wait
  // for global stores too.
  __device__ static void sync() {
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;"
        "barrier.cluster.arrive.relaxed;"
        "barrier.cluster.wait;" ::
            : "memory");
  }

  // A block's memory must outlive the others' reads.
  __device__ static void leave() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  template <class T>
  __device__ static T* in_block(int rank, T* own) {
    return static_cast<T*>(__cluster_map_shared_rank(own, rank));
  }
#else
  __device__ static int rank() { return 0; }
  __device__ static int size() { return 1; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void leave() {}

  template <class T>
  __device__ static T* in_block(int /*rank*/, T* own) {
    return own;
  }
#endif
};

}  // namespace expertly::gpu
