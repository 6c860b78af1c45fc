// The two jobs that only a model on several ranks needs.
#pragma once

#include "formats/job.h"

namespace expertly {

// Numbers a rank's own experts from 0. The others become -1, which contributes nothing.
struct OwnExperts {
  static constexpr int kPairsEach = 1024;

  const int* ids;
  int pairs, first, count;
  int* own;

  int64_t tasks() const { return ceil_div(pairs, kPairsEach); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int64_t end = min<int64_t>((task + 1) * kPairsEach, pairs);
    for (int64_t pair = task * kPairsEach + team.rank(); pair < end; pair += team.size())
      own[pair] = ids[pair] >= first && ids[pair] < first + count ? ids[pair] - first : -1;
  }
};

// y = the sum of the rows of x, in their order and in float32.
struct SumRows {
  static constexpr int kColsEach = 2048;

  const bf16* x;
  int rows;
  int64_t cols;
  bf16* y;

  int64_t tasks() const { return ceil_div(cols, kColsEach); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int64_t first = task * kColsEach;
    const int width = static_cast<int>(min<int64_t>(kColsEach, cols - first));
    const Source source{x + first, DType::bf16, cols};
    for (int col = team.rank() * 8; col < width; col += team.size() * 8) {
      float sums[8] = {};
      for (int row = 0; row < rows; ++row) {
        float values[8];
        source.load8(row, col, width, values);
        EX_UNROLL for (int i = 0; i < 8; ++i) sums[i] += values[i];
      }
      bf16 rounded[8];
      EX_UNROLL for (int i = 0; i < 8; ++i) rounded[i] = bf16(sums[i]);
      store8(y + first + col, rounded, width - col);
    }
  }
};

}  // namespace expertly
