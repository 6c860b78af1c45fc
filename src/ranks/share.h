#pragma once

#include "core/common.h"

namespace expertly {

// One rank's run of some experts, heads or features. There may be fewer parts than ranks: the ranks past the
// last part then hold the parts again, and sums leave them out.
struct Share {
  int first = 0, count = 0;
  int parts = 1;

  // As even as it can be when `total` is cut only at multiples of `unit`.
  static Share of(int total, int unit, int rank, int ranks) {
    const int64_t units = ceil_div(total, unit);
    const int parts = static_cast<int>(min<int64_t>(units, ranks));
    const auto start = [&](int part) { return min(static_cast<int>(part * units / parts) * unit, total); };
    return {start(rank % parts), start(rank % parts + 1) - start(rank % parts), parts};
  }

  // The same run, counted in pieces of which each item has `width`.
  Share times(int width) const { return {first * width, count * width, parts}; }
};

}  // namespace expertly
