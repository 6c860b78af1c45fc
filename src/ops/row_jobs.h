// Two small jobs on activations, which only some MoE layers need.
#pragma once

#include "formats/job.h"

namespace expertly {

// y[pair] = weights[pair] * x[pair / top_k], for routers whose weight applies to the input.
struct WeighInputs {
  const bf16* x;
  const float* weights;
  int top_k, pairs, cols;
  bf16* y;

  int64_t tasks() const { return Strips::count(pairs, cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    Strips::patch(pairs, cols, task).cover<1>(team, [&](int pair, int col) {
      y[int64_t{pair} * cols + col] =
          bf16(weights[pair] * static_cast<float>(x[int64_t{pair / top_k} * cols + col]));
    });
  }
};

// y += x, or with a gate, y += gate[row] * x.
struct AddRows {
  const bf16* x;
  const float* gate;
  int rows, cols;
  bf16* y;

  int64_t tasks() const { return Strips::count(rows, cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    Strips::patch(rows, cols, task).cover<1>(team, [&](int row, int col) {
      const int64_t at = int64_t{row} * cols + col;
      y[at] = bf16(fmaf(gate ? gate[row] : 1, static_cast<float>(x[at]), static_cast<float>(y[at])));
    });
  }
};

}  // namespace expertly
