// Programmatic dependent launch. A kernel may start while those before it still run, so it touches
// nothing that they write, or read, until grid_dependency_wait() has returned.
#pragma once

#include <cuda_runtime.h>

#include "backends/cuda/card.h"
#include "backends/ptx/sync.cuh"
#include "core/cuda_api.h"
#include "expertly/tensor.h"

namespace expertly::gpu {

using ptx::grid_dependency_wait;
using ptx::launch_dependents;

// The first line of a kernel that has nothing to do early.
__device__ __forceinline__ void launch_dependents_and_wait() {
  launch_dependents();
  grid_dependency_wait();
}

struct Grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;    // blocks
  bool shares_sm = false;  // the next launch needs the rest of the SM's shared memory
};

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const Grid& grid, Stream stream, const Args&... args) {
  if (grid.blocks.x == 0) return;
  const Card card = Card::current();
  if (grid.shared_bytes > (size_t{48} << 10)) {
    // The limit is always the card's largest: one that followed the grid could fall under another thread's
    // launch.
    EX_CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes));
  }
  cudaLaunchAttribute attributes[3] = {{cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.programmaticStreamSerializationAllowed = card.overlaps_launches();
  unsigned count = 1;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
  }
  // An empty SM divides its memory between L1 and shared memory to suit the first block that comes, and keeps
  // that division until it is empty again.
  if (grid.shares_sm) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config{grid.blocks,       dim3(grid.threads),
                                  grid.shared_bytes, static_cast<cudaStream_t>(stream),
                                  attributes,        count};
  EX_CUDA(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace expertly::gpu
