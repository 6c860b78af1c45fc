// Thread blocks that read each other's shared memory. Before sm_90, a cluster is one block.
#pragma once

#include <cstdint>

namespace expertly::gpu {

struct Cluster {
  static constexpr int kMostBlocks = 8;

#if __CUDA_ARCH__ >= 900
  __device__ static int rank() { return static_cast<int>(__clusterRelativeBlockRank()); }
  __device__ static int size() { return static_cast<int>(__clusterSizeInBlocks()); }

  __device__ static void sync() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  // A block's memory must outlive the others' reads.
  __device__ static void leave() {
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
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
