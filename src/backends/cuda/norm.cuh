// The phases of a NormOp, for a thread's eight columns. Every kernel that normalises uses them, so all agree.
#pragma once

#include "backends/cuda/dispatch.h"
#include "backends/cuda/quantize.cuh"
#include "ops/ops.h"

namespace expertly::gpu {

struct alignas(16) Floats {
  float at[8];
};

__device__ __forceinline__ Floats stream_before(const NormOp& op, int64_t token, int col) {
  if (!op.residual || op.token_ids) return {};
  return *reinterpret_cast<const Floats*>(op.stream_before() + token * op.width + col);
}

// Returns the values to be normalised, which are also the residual stream's next ones.
__device__ __forceinline__ Floats add_to_stream(const NormOp& op, const Floats& before, const bf16* x) {
  Floats values;
  load_bf16x8(x, values.at);
  if (!op.residual) return values;
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = fmaf(values.at[i], op.x_scale, before.at[i]);
  return values;
}

__device__ __forceinline__ Floats norm_inputs(const NormOp& op, int64_t token, int col) {
  return add_to_stream(op, stream_before(op, token, col),
                       op.x + (op.token_ids ? op.token_ids[token] : token) * op.x_stride + col);
}

__device__ __forceinline__ float add_squares(const Floats& values, float sum) {
  for (const float value : values.at) sum = fmaf(value, value, sum);
  return sum;
}

__device__ __forceinline__ void apply_norm(const NormOp& op, float squares, const Floats& gains,
                                           Floats& values) {
  const float inverse_rms = rsqrtf(fmaf(squares, __fdividef(1, static_cast<float>(op.width)), op.eps));
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] *= inverse_rms * gains.at[i];
}

// Stores the results if they are inside the row, and their FP8 codes too if `rounded` has rows. The whole
// warp must call.
__device__ __forceinline__ void store_norm(const NormOp& op, const QuantizeOp& rounded, int64_t token,
                                           int col, const Floats& values) {
  uint4 packed{};
  if (col < op.width) {
    store_bf16x8(reinterpret_cast<bf16*>(&packed), values.at);
    *reinterpret_cast<uint4*>(op.y + token * op.y_stride + col) = packed;
  }
  if (rounded.rows == 0) return;
  const QuantizedEight result = quantize_eight(packed);
  if (col >= op.width) return;
  *reinterpret_cast<uint2*>(rounded.codes + token * op.width + col) = result.codes;
  if (col % kScaleBlock == 0)
    rounded.scales[token * ceil_div(op.width, kScaleBlock) + col / kScaleBlock] = result.scale;
}

}  // namespace expertly::gpu
