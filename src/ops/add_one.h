#pragma once

#include "core/common.h"

namespace expertly {

// A job that makes a zero-centred norm's gain from its weight. The weight itself stays as it was sent.
struct AddOne {
  const float* from;
  int count;
  float* to;

  static int64_t tasks() { return 1; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t /*task*/) const {
    for (int i = team.rank(); i < count; i += team.size()) to[i] = 1 + from[i];
  }
};

}  // namespace expertly
