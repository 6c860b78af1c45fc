#pragma once

#include "backends/cuda/plans.h"

namespace expertly::gpu {

// What a row's sums are multiplied by, and what is added to them, before the activation.
struct RowAffine {
  float scale, bias;

  __device__ static bool needed(const Gemm& gemm) {
    return has_row_scales(gemm.weights.format) || gemm.weights.bias || gemm.scale != 1;
  }

  __device__ static RowAffine of(const Gemm& gemm, int expert, int part, int output, float factor = 1) {
    const Weights& weights = gemm.weights;
    const int row = (expert * weights.parts + part) * weights.rows + ::min(output, weights.rows - 1);
    return {gemm.scale * factor * (has_row_scales(weights.format) ? weights.scales[row] : 1),
            weights.bias ? weights.bias[row] : 0};
  }

  __device__ void apply(float& sum) const { sum = fmaf(sum, scale, bias); }
};

}  // namespace expertly::gpu
