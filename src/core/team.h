#pragma once

#include <atomic>

#include "core/common.h"

namespace expertly {

// Code that takes a team runs on the CPU as it does on a warp or a thread block. This is the team of one,
// and the interface of the others.
struct SoloTeam {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}

  // Over the team's members; all of them call, and all get the result.
  template <class T>
  static T max(T value) {
    return value;
  }
  template <class T>
  static T sum(T value) {
    return value;
  }

  // Atomic, also across teams. raise() takes a maximum of values that are not negative.
  static void add(uint64_t* total, uint64_t value) {
    std::atomic_ref(*total).fetch_add(value, std::memory_order_relaxed);
  }
  static void raise(float* maximum, float value) {
    const std::atomic_ref shared(*maximum);
    for (float seen = shared.load(); seen < value && !shared.compare_exchange_weak(seen, value);) {
    }
  }
};

}  // namespace expertly
