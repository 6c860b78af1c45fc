// What the warps of a single token's thread block share.
#pragma once

#include "backends/hopper/chain.cuh"
#include "backends/hopper/gemv/params.h"

namespace expertly::hopper::gemv {

struct SharedMemory : SharedBytes {
  using SharedBytes::SharedBytes;

  __device__ Header& header() const { return *at<Header>(0); }
  __device__ volatile Progress& progress() const { return header().progress; }
  __device__ Barrier& chosen() const { return reinterpret_cast<Barrier&>(header().chosen); }
  __device__ Barrier& full(int group, int stage) const {
    return reinterpret_cast<Barrier&>(header().full[group * kMaxStages + stage]);
  }
  __device__ Barrier& empty(int group, int stage) const {
    return reinterpret_cast<Barrier&>(header().empty[group * kMaxStages + stage]);
  }
};

// The ids of the kernel's named barriers.
enum class GemvBarrier : uint8_t { consumers = 1, routed_tokens, shared_tokens };

__device__ __forceinline__ void sync_consumers() {
  ptx::named_barrier_sync<kConsumers>(GemvBarrier::consumers);
}

__device__ __forceinline__ int lane() { return gpu::WarpTeam::rank(); }

constexpr int kNowhere = -1;  // the place of a result that nobody wants

// Which run one half of a strip belongs to.
struct Run {
  int choice, first_output;
  int part;  // 1 for the up rows of a gated expert
  bool exists;

  __device__ Run(const Problem& problem, int strip, int half) {
    const bool gated = problem.gemm.weights.parts > 1;
    const int index = gated ? strip : 2 * strip + half;
    const int number = static_cast<int>(blockIdx.x) * problem.runs + ::max(index, 0);
    choice = problem.choices.remainder(number);
    first_output = 8 * problem.choices.quotient(number);
    part = gated ? half : 0;
    exists = index >= 0 && index < problem.runs && first_output < problem.gemm.weights.rows;
  }

  __device__ int output() const { return first_output + lane() / 4; }  // this thread's
};

// An id out of range runs as some other expert, and the sum leaves it out.
__device__ __forceinline__ int nearest_expert(const Problem& problem, int id) {
  return ::min(::max(id, 0), problem.gemm.weights.experts - 1);
}

}  // namespace expertly::hopper::gemv
