// The kernel's counters must start at zero. An ordinary launch gets them from scratch, behind a memset. In a
// graph that would part the kernel from its predecessor, so a graph borrows a set that each launch leaves
// ready for the next.
#pragma once

#include "core/common.h"
#include "expertly/tensor.h"

namespace expertly::mega {

// The counters lie in this order: queue, signals[2 turns][signals], arrivals[arrivals].
//
// The queue and the arrivals return to zero by themselves. Launches use the two turns alternately, and each
// clears the other one.
struct CounterLayout {
  static constexpr int kApart = 16;  // ints between counters that many blocks watch

  int signals;
  int64_t arrivals;

  EX_HD constexpr int turn(int which) const { return kApart * (1 + which * signals); }
  EX_HD constexpr int first_arrival() const { return turn(2); }
  EX_HD constexpr int64_t size() const noexcept { return first_arrival() + arrivals; }
};

constexpr int kLentSets = 256;
constexpr CounterLayout kLentLayout{256, 4096};

// Returns a set for the next launch, or -1 if the stream is not capturing or all sets are lent. A capture
// holds two until its graph is destroyed, and uses them alternately: a launch claims its first tasks while
// the one before it still runs.
int borrow_counters(Stream stream);

}  // namespace expertly::mega
