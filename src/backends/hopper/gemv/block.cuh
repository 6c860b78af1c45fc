// What the warps of a single token's thread block share.
#pragma once

#include "backends/hopper/fetch.cuh"
#include "backends/hopper/gemv/pass.h"

namespace expertly::hopper::gemv {

struct Memory {
  uint8_t* bytes;

  __device__ Header& header() const { return *at<Header>(0); }

  template <class T>
  __device__ T* at(int place) const {
    return reinterpret_cast<T*>(bytes + place);
  }
};

__device__ __forceinline__ Barrier& barrier(uint64_t& word) { return reinterpret_cast<Barrier&>(word); }

// For all but the feeding warps.
__device__ __forceinline__ void meet() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

// Exact for numbers below 2^16, in a fraction of a division's instructions.
__device__ __forceinline__ int small_quotient(int number, int divisor) {
  return static_cast<int>(__fdividef(static_cast<float>(number) + 0.5F, static_cast<float>(divisor)));
}

// Which strip a warp has.
struct Place {
  int index;  // among the block's strips of the part
  int slot, first_output;
  int ring;  // where it lies in the first stage
  bool exists;

  __device__ Place(const Part& part, int warp) : index(warp - part.first_warp) {
    const int number = static_cast<int>(blockIdx.x) * part.strips + ::max(index, 0);
    const int strip = small_quotient(number, part.gemm.tokens);
    slot = number - strip * part.gemm.tokens;
    first_output = strip * part.strip_outputs;
    ring = part.ring + index * 2 * part.half_pitch;
    exists = index >= 0 && index < part.strips && first_output < part.gemm.weights.rows;
  }

  // An id out of range runs as some other expert, and the sum leaves it out.
  __device__ int expert(const Part& part, const Header& header) const {
    return ::min(::max(header.ids[slot], 0), part.gemm.weights.experts - 1);
  }
};

}  // namespace expertly::hopper::gemv
