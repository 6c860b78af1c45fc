// A warp's tensor-core instructions (mma.sync), and the moves of their fragments to and from shared memory.
#pragma once

#include "backends/ptx/registers.cuh"

namespace expertly::ptx {

// Loads four 8x8 matrices of 16-bit elements. Lanes 8m to 8m + 7 name the rows of matrix m.
__device__ __forceinline__ void ldmatrix(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit elements, of which each lane holds a pair.
__device__ __forceinline__ uint32_t movmatrix(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Stores four matrices as ldmatrix would load them. It needs sm_90 or later.
template <bool kTransposed>
__device__ __forceinline__ void stmatrix(void* row, const uint32_t (&words)[4]) {
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
}

// Each of these adds A (16 rows) times B (8 columns) to `sum`, over 32 bytes of K. E4M3 needs sm_89 or later.
#define EX_MMA(NAME, SHAPE, TYPE)                                                                           \
  __device__ __forceinline__ void NAME(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
    asm("mma.sync.aligned." #SHAPE ".row.col.f32." #TYPE "." #TYPE                                          \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                    \
  }

EX_MMA(mma_bf16, m16n8k16, bf16)
EX_MMA(mma_f16, m16n8k16, f16)
EX_MMA(mma_e4m3, m16n8k32, e4m3)
#undef EX_MMA

}  // namespace expertly::ptx
