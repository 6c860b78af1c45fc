// Loads, stores and asynchronous copies that every GPU from sm_80 on has. A uint32_t address is in shared
// memory.
#pragma once

#include "backends/ptx/registers.cuh"

namespace expertly::ptx {

// Starts a copy of 16 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
__device__ __forceinline__ void cp_async16(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

// Starts a copy of 4 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
__device__ __forceinline__ void cp_async4(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(valid ? 4 : 0)
               : "memory");
}

// cp_async16 for one cell of a matrix, with no branch. A row past `rows` is left alone, and a column past
// `columns` gets zeros.
__device__ __forceinline__ void cp_async16_within(uint32_t to, const void* from, int row, uint32_t rows,
                                                  int column, int columns) {
  asm volatile(
      "{ .reg .pred wanted, outside; setp.gt.u32 wanted, %2, %3; setp.le.s32 outside, %4, %5;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(to),
      "l"(from), "r"(rows), "r"(row), "r"(columns), "r"(column)
      : "memory");
}

__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Stores 16 bytes at once. The compiler splits a plain store of a uint4 in four, wherever it loses track of
// the alignment.
__device__ __forceinline__ void store16(void* global, uint4 value, bool wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::
          "l"(global),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(uint32_t{wanted})
      : "memory");
}

// Stores that need no branch.
__device__ __forceinline__ void store_if(bool wanted, float* global, float value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(global), "f"(value),
               "r"(uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, uint16_t* global, uint16_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(global), "h"(value),
               "r"(uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, uint2* global, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(global),
               "r"(value.x), "r"(value.y), "r"(uint32_t{wanted})
               : "memory");
}

// Adds 1 to a counter with no branch, and gives what it held before. ptxas would wait for atom.add at once.
__device__ __forceinline__ void draw_if(bool wanted, int* counter, int& before) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p atom.global.inc.u32 %0, [%1], 0x7FFFFFFF; }"
               : "+r"(before)
               : "l"(counter), "r"(uint32_t{wanted})
               : "memory");
}

// A load that needs no branch. Unless `wanted`, the value stays as it is.
__device__ __forceinline__ void load_if(bool wanted, const float2* global, float2& value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.f32 {%0, %1}, [%2]; }"
               : "+f"(value.x), "+f"(value.y)
               : "l"(global), "r"(uint32_t{wanted})
               : "memory");
}

// Loads from L2, never from L1. The compiler keeps it in order with the waits around it.
__device__ __forceinline__ int load_past_l1(const int* global) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

// The same with no branch, as load_if().
__device__ __forceinline__ void load_past_l1_if(bool wanted, const uint4* global, uint4& value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(global), "r"(uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void load_past_l1_if(bool wanted, const uint2* global, uint2& value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.cg.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(value.x), "+r"(value.y)
               : "l"(global), "r"(uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void load_past_l1_if(bool wanted, const float* global, float& value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(global), "r"(uint32_t{wanted})
               : "memory");
}

// Loads 16 bytes, and has L2 fetch all of their line.
__device__ __forceinline__ float4 load_with_line(const float4* global) {
  float4 v;
  asm volatile("ld.global.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(global));
  return v;
}

__device__ __forceinline__ void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Whole multiples of 16 bytes. It does nothing before sm_90.
__device__ __forceinline__ void bulk_prefetch_l2(const void* global, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// These three order memory among the thread blocks of one GPU.

__device__ __forceinline__ int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

__device__ __forceinline__ void increment_release(int* counter) {
  asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Returns the counter's earlier value. After `last`, the counter wraps to zero.
__device__ __forceinline__ uint32_t wrapping_increment_acq_rel(int* counter, uint32_t last) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(last) : "memory");
  return earlier;
}

}  // namespace expertly::ptx
