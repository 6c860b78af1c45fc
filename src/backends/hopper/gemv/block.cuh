// What the warps of a single token's thread block share.
#pragma once

#include "backends/hopper/fetch.cuh"
#include "backends/hopper/gemv/params.h"
#include "backends/ptx/sync.cuh"

namespace expertly::hopper::gemv {

struct SharedMemory {
  uint8_t* bytes;

  __device__ Header& header() const { return *at<Header>(0); }

  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(bytes + offset);
  }
};

__device__ __forceinline__ Barrier& barrier(uint64_t& word) { return reinterpret_cast<Barrier&>(word); }

// The ids of the kernel's named barriers.
enum class GemvBarrier : uint8_t { consumers = 1 };

__device__ __forceinline__ void sync_consumers() {
  ptx::named_barrier_sync<kThreads>(GemvBarrier::consumers);
}

// Which strip of which expert a consumer warp has.
struct StripCoords {
  int index;  // among the block's strips of this problem
  int choice, first_output;
  int ring;  // its offset in shared memory, in the first stage
  bool exists;

  __device__ StripCoords(const Problem& problem, int warp) : index(warp - problem.first_warp) {
    const int number =
        (static_cast<int>(blockIdx.x) - problem.first_block) * problem.strips + ::max(index, 0);
    const int strip = small_quotient(number, problem.choices);
    choice = ::min(number - strip * problem.choices, problem.gemm.tokens - 1);
    first_output = strip * problem.strip_outputs;
    ring = problem.ring + index * 2 * problem.half_pitch;
    exists = index >= 0 && index < problem.strips && first_output < problem.gemm.weights.rows;
  }

  // An id out of range runs as some other expert, and the sum leaves it out.
  __device__ int expert(const Problem& problem, const Header& header) const {
    return ::min(::max(header.ids[choice], 0), problem.gemm.weights.experts - 1);
  }
};

}  // namespace expertly::hopper::gemv
