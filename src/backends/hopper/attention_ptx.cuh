// The instructions that attention needs and the GEMM does not.
#pragma once

#include "backends/hopper/pipeline.cuh"
#include "backends/hopper/wgmma.cuh"

namespace expertly::hopper {

// What lies outside the tensor, before it or after it, arrives as zeros.
__device__ __forceinline__ void fetch_box(void* to, const CUtensorMap& map, int x, int y, int z,
                                          Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(gpu::shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(gpu::shared_address(&full))
      : "memory");
}

// The warpgroups start their products by turns, so that one multiplies while the others exponentiate.
template <int kGroups>
struct ProductTurns {
  __device__ static void take(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
  __device__ static void pass(int group) {
    asm volatile("bar.arrive %0, 256;" ::"r"(group == kGroups - 1 ? 1 : 2 + group) : "memory");
  }
};

// 64 queries by 128 keys, over 16 columns.
template <bool kAdd>
__device__ __forceinline__ void multiply_keys(float* d, uint64_t queries, uint64_t keys) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" EX_NAMES64
               "}, %64, %65, %66, 1, 1, 0, 0;"
               : EX_SUMS64
               : "l"(queries), "l"(keys), "n"(int{kAdd}));
}

// 64 queries by kWidth columns, over 16 keys. Values are a transposed operand: its descriptor's stride leads
// to the next 8 keys, and its leading offset to the next 64 columns, which are kBlockPitch bytes on.
template <int kWidth, int kBlockPitch>
__device__ __forceinline__ void multiply_values(float* d, const uint32_t* weights, uint64_t values) {
  values |= uint32_t{kBlockPitch / 16} << 16;
  if constexpr (kWidth == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" EX_NAMES32
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : EX_SUMS32
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values));
  } else {
    static_assert(kWidth == 128);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" EX_NAMES64
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : EX_SUMS64
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values));
  }
}

}  // namespace expertly::hopper
