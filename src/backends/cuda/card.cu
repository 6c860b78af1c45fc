#include <map>

#include "backends/cuda/card.h"
#include "core/cuda_api.h"

namespace expertly::gpu {
namespace {

// Never launched: its attributes tell which architecture's code the driver chose.
__global__ void probe_kernel() {}

}  // namespace

Card Card::current() {
  thread_local std::map<int, Card> cards;
  int device = 0;
  EX_CUDA(cudaGetDevice(&device));
  if (!cards.contains(device)) {
    cudaFuncAttributes probe{};
    check_cuda(cudaFuncGetAttributes(&probe, probe_kernel),
               "finding kernels for this GPU among EXPERTLY_CUDA_ARCHITECTURES");
    Card card{probe.ptxVersion, 0};
    EX_CUDA(cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    cards.emplace(device, card);
  }
  return cards.at(device);
}

}  // namespace expertly::gpu
