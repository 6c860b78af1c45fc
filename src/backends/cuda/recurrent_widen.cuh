// Kimi Delta Attention makes its time steps and its gate by low-rank projections. For a few sequences, a
// launch that widens them would be all latency, so the recurrence does that itself.
#pragma once

#include "backends/cuda/recurrent.h"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/mma.cuh"

namespace expertly::gpu {

// One warp's product of a head's rows by one token, with the bits of the GEMM.
class Widener {
 public:
  struct alignas(16) Memory {
    bf16 weights[kWidenedWidth][kWidenedWidth + 8];  // the padding spreads the rows over the banks
    bf16 x[kWidenedWidth], results[kWidenedWidth];
  };

  __device__ Widener(const Widening& product, Memory& memory) : product_(product), memory_(memory) {}

  // It reads only weights.
  __device__ __forceinline__ void prepare(int head) const {
    if (!product_.weights) return;
    const bf16* from = product_.weights + head * kWidenedWidth * kWidenedWidth + 8 * lane();
    const uint32_t to = ptx::shared_address(&memory_.weights[lane() / 16][lane() % 16 * 8]);
#pragma unroll 4
    for (int row = 0; row < kWidenedWidth; row += 2)
      ptx::cp_async16(to + row * sizeof(memory_.weights[0]), from + row * kWidenedWidth, true);
  }

  // Returns the head's values, which are `given` if there is no product.
  __device__ __forceinline__ const bf16* operator()(int token, const bf16* given) const {
    if (!product_.weights) return given;
    reinterpret_cast<uint2*>(memory_.x)[lane()] =
        reinterpret_cast<const uint2*>(product_.x + token * product_.x_stride)[lane()];
    ptx::cp_async_wait_all();
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < kWidenedWidth; row += 16 * kStrips) {
      float sums[kStrips][4] = {};
#pragma unroll
      for (int col = 0; col < kWidenedWidth; col += 32) {
        uint32_t x[4];
        ptx::ldmatrix(x, memory_.x + col + lane() / 8 * 8);  // every column of the instruction has the token
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          const int strip = i % kStrips, step = i / kStrips;
          uint32_t fragment[4];
          ptx::ldmatrix(fragment,
                        &memory_.weights[row + 16 * strip + lane() % 16][col + 16 * step + lane() / 16 * 8]);
          ptx::mma_bf16(sums[strip], fragment, x[2 * step], x[2 * step + 1]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2 * kStrips; ++half) {
        if (lane() % 4 == 0)
          memory_.results[row + 8 * half + lane() / 4] = bf16(sums[half / 2][half % 2 * 2]);
      }
    }
    __syncwarp();
    return memory_.results;
  }

 private:
  static constexpr int kStrips = 4;  // of 16 rows, whose chains of sums hide each other's latency

  __device__ static int lane() { return opaque_lane(); }

  const Widening& product_;
  Memory& memory_;
};

// In a Widener's place, where the values are always given.
struct NoWidener {
  __device__ void prepare(int /*head*/) const {}
  __device__ const bf16* operator()(int /*token*/, const bf16* given) const { return given; }
};

}  // namespace expertly::gpu
