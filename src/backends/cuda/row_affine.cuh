#pragma once

#include "backends/cuda/plans.h"

namespace expertly::gpu {

// What a row's sums are multiplied by, and what is added to them, before the activation.
struct RowAffine {
  float scale, bias;

  __device__ static RowAffine of(const Gemm& gemm, int expert, int part, int output, float factor = 1) {
    return stored(gemm.weights, expert, part, output).times(gemm.scale * factor);
  }

  __device__ static RowAffine stored(const Weights& weights, int expert, int part, int output) {
    const int row = (expert * weights.parts + part) * weights.rows + ::min(output, weights.rows - 1);
    return {has_row_scales(weights.format) ? weights.scales[row] : 1, weights.bias ? weights.bias[row] : 0};
  }

  __device__ RowAffine times(float factor) const { return {factor * scale, bias}; }
  __device__ void apply(float& sum) const { sum = fmaf(sum, scale, bias); }
};

}  // namespace expertly::gpu
