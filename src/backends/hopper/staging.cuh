// Outputs on their way from registers to global memory. They pass through shared memory, 64 tokens by up
// to 64 outputs for each warpgroup, so that they leave in whole rows.
#pragma once

#include "backends/cuda/row_affine.cuh"
#include "backends/hopper/pipeline.cuh"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/mma.cuh"
#include "backends/ptx/sync.cuh"
#include "ops/formulas.h"

namespace expertly::hopper {

__device__ __forceinline__ int64_t index_of(const gpu::Gemm::Output& y, const gpu::Tile& tile, int token,
                                            int output) {
  return (tile.first_token + token) * y.stride + tile.expert * y.expert_stride + output;
}

template <class C>
class Staging {
 public:
  __device__ Staging(const gpu::Gemm& gemm, const gpu::Tile& tile, ThreadCoords coords,
                     typename C::Shared& shared)
      : gemm_(gemm), tile_(tile), coords_(coords), shared_(shared) {}

  __device__ bool possible() const {
    return C::Shared::kStaged && gemm_.y.dtype != DType::f32 &&
           (gemm_.weights.rows | gemm_.y.stride | gemm_.y.expert_stride) % 8 == 0;
  }

  // fill(rows) writes rows[token][output] for this warpgroup's `outputs` outputs, 32 or 64.
  template <class Fill>
  __device__ __forceinline__ void store(int first_token, int first_output, int outputs,
                                        const Fill& fill) const {
    sync();
    fill(shared_.outputs[coords_.group]);
    sync();
    const int tokens = ::min(tile_.tokens - first_token, kStagedTokens);
    write_bf16(first_token, tokens, first_output, outputs);
  }

 private:
  __device__ __forceinline__ void sync() const {
    ptx::named_barrier_sync<kGroupThreads>(GemmBarrier::staging, coords_.group);
  }

  __device__ __forceinline__ void write_bf16(int first_token, int tokens, int first_output,
                                             int outputs) const {
    const int thread = 32 * coords_.warp + coords_.lane;
    const int shift = outputs == 64 ? 3 : 2;  // 8 or 4 threads on a token
    const int offset = (thread & ((1 << shift) - 1)) * 8;
    if (first_output + offset >= gemm_.weights.rows) return;
    const int token = thread >> shift;
    const int apart = kGroupThreads >> shift;
    uint4 pieces[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pieces[i] = *reinterpret_cast<const uint4*>(
          &shared_.outputs[coords_.group][(token + i * apart) % kStagedTokens][offset]);
    }
    bf16* to = static_cast<bf16*>(gemm_.y.data) +
               index_of(gemm_.y, tile_, first_token + token, first_output + offset);
#pragma unroll
    for (int i = 0; i < 4; ++i, to += apart * gemm_.y.stride)
      ptx::store16(to, pieces[i], token + i * apart < tokens);
  }

  const gpu::Gemm& gemm_;
  gpu::Tile tile_;
  ThreadCoords coords_;
  typename C::Shared& shared_;
};

// Activates two sums that are 8 weight rows apart: gate and up, whose result replaces the first, or two
// outputs.
template <class Activate>
__device__ __forceinline__ void activate_pair(const Activate& activate, float& first, float& second) {
  if constexpr (kTakesGate<Activate>) {
    first = activate(first, second);
  } else {
    first = activate(first);
    second = activate(second);
  }
}

}  // namespace expertly::hopper
