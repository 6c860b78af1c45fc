// The phases of a NormOp, for a thread's eight columns. Every kernel that normalises uses them, so all agree.
#pragma once

#include "backends/cuda/bf16.cuh"
#include "ops/ops.h"

namespace expertly::gpu {

struct alignas(16) Floats {
  float at[8];
};

// Returns the values to be normalised, which are also the residual stream's next ones.
__device__ __forceinline__ Floats norm_inputs(const NormOp& op, int64_t token, int col) {
  Floats values;
  load_bf16x8(op.x + (op.token_ids ? op.token_ids[token] : token) * op.x_stride + col, values.at);
  if (!op.residual) return values;
  const Floats before =
      op.token_ids ? Floats{} : *reinterpret_cast<const Floats*>(op.stream_before() + token * op.width + col);
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] = fmaf(values.at[i], op.x_scale, before.at[i]);
  return values;
}

__device__ __forceinline__ float add_squares(const Floats& values, float sum) {
  for (const float value : values.at) sum = fmaf(value, value, sum);
  return sum;
}

__device__ __forceinline__ void apply_norm(const NormOp& op, float squares, const Floats& gains,
                                           Floats& values) {
  const float inverse_rms = rsqrtf(squares / static_cast<float>(op.width) + op.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) values.at[i] *= inverse_rms * gains.at[i];
}

}  // namespace expertly::gpu
