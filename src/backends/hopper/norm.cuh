// The norm as each thread block of a product repeats it: a thread for each eight columns. It has
// norm_kernel's bits, and no branches.
#pragma once

#include "backends/cuda/norm.cuh"
#include "backends/hopper/chain.h"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper {

// A token's sum of squares in each warp. Those of absent warps must be zero.
struct alignas(16) WarpSquares {
  float of_warp[kNormWarps];

  // What a warp's butterfly would make of them, without its five shuffles.
  __device__ __forceinline__ float total() const {
    const auto* fours = reinterpret_cast<const float4*>(of_warp);
    const float4 a = fours[0], b = fours[1], c = fours[2];
    return ((a.x + c.x + b.x) + (a.z + c.z + b.z)) + ((a.y + c.y + b.y) + (a.w + c.w + b.w));
  }
};

// A token takes fetch(), add(), a sync of the warps, and finish().
class ColumnNorm {
 public:
  struct Inputs {
    static constexpr uint32_t kNothing = 0x80000000;  // adding -0 changes no bit

    uint4 addend{};
    uint4 before[2] = {{kNothing, kNothing, kNothing, kNothing}, {kNothing, kNothing, kNothing, kNothing}};
  };

  // It reads only weights. If it `writes`, the block stores the norm's results too.
  __device__ __forceinline__ ColumnNorm(const NormOp& op, bool writes)
      : op_(op), writes_(writes), x_scale_(op.residual ? op.x_scale : 1) {
    if (inside()) gains_ = *reinterpret_cast<const gpu::Floats*>(op.weight + col());
  }

  __device__ __forceinline__ void fetch(uint32_t token, Inputs& to, bool wanted = true) const {
    const bf16* x = op_.x + (token * static_cast<uint32_t>(op_.x_stride) + col());
    const auto* stream = reinterpret_cast<const uint4*>(op_.stream_before() + (token * op_.width + col()));
    ptx::load_past_l1_if(wanted & inside(), reinterpret_cast<const uint4*>(x), to.addend);
#pragma unroll
    for (int i = 0; i < 2; ++i) ptx::load_past_l1_if(wanted & streams(), stream + i, to.before[i]);
  }

  // Returns the stream's next values.
  __device__ __forceinline__ gpu::Floats add(uint32_t token, const Inputs& inputs,
                                             WarpSquares& squares) const {
    gpu::Floats values;
    gpu::load_bf16x8(reinterpret_cast<const bf16*>(&inputs.addend), values.at);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values.at[i] = fmaf(values.at[i], x_scale_, reinterpret_cast<const float*>(inputs.before)[i]);
    squares.of_warp[threadIdx.x / 32] = gpu::WarpTeam::sum(gpu::add_squares(values, 0));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::store16(op_.residual + (token * op_.width + col()) + 4 * i,
                   reinterpret_cast<const uint4*>(&values)[i], writes_ & streams());
    }
    return values;
  }

  // Returns the results in BF16. Past the row, the gains make them 0.
  __device__ __forceinline__ uint4 finish(uint32_t token, gpu::Floats values,
                                          const WarpSquares& squares) const {
    gpu::apply_norm(op_, squares.total(), gains_, values);
    uint4 packed;
    gpu::store_bf16x8(reinterpret_cast<bf16*>(&packed), values.at);
    ptx::store16(op_.y + (token * static_cast<uint32_t>(op_.y_stride) + col()), packed, writes_ & inside());
    return packed;
  }

 private:
  __device__ static uint32_t col() { return 8 * threadIdx.x; }
  __device__ bool inside() const { return col() < op_.width; }
  __device__ bool streams() const { return inside() & (op_.residual != nullptr); }

  const NormOp& op_;
  bool writes_;
  float x_scale_;
  gpu::Floats gains_{};
};

}  // namespace expertly::hopper
