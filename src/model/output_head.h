#pragma once

#include "ops/ops.h"

namespace expertly {

// The logits, [rows, vocabulary], of the hidden states that `order` names, or else of the first.
inline LinearOp logits_product(const Weights& head, int rows, const bf16* hidden, const int* order,
                               float* logits, float scale = 1) {
  return {.weights = head,
          .tokens = rows,
          .x = hidden,
          .x_stride = head.cols,
          .y = logits,
          .y_stride = head.rows,
          .y_dtype = DType::f32,
          .scale = scale,
          .x_rows = order};
}

}  // namespace expertly
