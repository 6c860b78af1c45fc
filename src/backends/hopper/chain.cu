#include "backends/hopper/chain.h"
#include "core/cuda_api.h"

namespace expertly::hopper {
namespace {

__device__ uint32_t passed_turns[Turn::kBlocks];

}  // namespace

Turn Turn::next() {
  static thread_local uint32_t launches = 0;
  void* passed = nullptr;
  EX_CUDA(cudaGetSymbolAddress(&passed, passed_turns));
  return {static_cast<uint32_t*>(passed), ++launches};
}

}  // namespace expertly::hopper
