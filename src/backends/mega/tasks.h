// A whole MoE layer as one numbered list of tasks. Each task needs only tasks with lower numbers, and thread
// blocks claim the numbers in order from one counter. So whatever a block waits for is already in the hands
// of a running block, and the kernel finishes on any number of SMs.
//
// Tasks meet through signals: counters that a task raises when its results are in memory. A tile of the
// second product waits only for the first product's tiles of the same tokens. Expert parallelism fits in as
// two more phases, which raise and await signals in a peer's memory.
#pragma once

#include "core/common.h"

namespace expertly::mega {

// In order. The shared expert's first product needs no routing, so it runs meanwhile.
enum class Phase : uint8_t { router, quantize, route, sort, shared_up, up, shared_down, down, sum, done };
constexpr int kPhases = static_cast<int>(Phase::done);

// What a task waits for: a signal that has been raised `count` times.
struct Need {
  int signal, count;
};

struct Place {
  Phase phase;
  int index;
};

struct TaskList {
  int counts[kPhases];  // for `up` and `down`, of each token tile
  int shared_token_tiles;
  int shared_inner_parts, inner_parts;  // how often a token tile's signal is raised before its second product
  bool shared_quantized;                // the shared expert reads the quantised tokens

  EX_HD int& operator[](Phase phase) { return counts[static_cast<int>(phase)]; }
  EX_HD int operator[](Phase phase) const { return counts[static_cast<int>(phase)]; }

  // The sort decides how many token tiles the routed products have. Earlier tasks do not depend on that.
  EX_HD int first_routed() const {
    return (*this)[Phase::router] + (*this)[Phase::quantize] + (*this)[Phase::route] + (*this)[Phase::sort] +
           (*this)[Phase::shared_up];
  }
  EX_HD Need token_tiles_known() const {
    return all_of((*this)[Phase::sort] > 0 ? Phase::sort : Phase::route);
  }

  // Past the end, the index counts on.
  EX_HD Place place_of(int number, int token_tiles) const {
    EX_UNROLL for (int i = 0; i < kPhases; ++i) {
      const auto phase = static_cast<Phase>(i);
      const int count = counts[i] * (phase == Phase::up || phase == Phase::down ? token_tiles : 1);
      if (number < count) return {phase, number};
      number -= count;
    }
    return {Phase::done, number};
  }

  EX_HD Need need_of(Phase phase, int token_tile, int token_tiles) const {
    switch (phase) {
      case Phase::route: return all_of(Phase::router);
      case Phase::sort: return all_of(Phase::route);
      case Phase::shared_up: return shared_quantized ? all_of(Phase::quantize) : Need{};
      case Phase::up: return all_of(Phase::quantize);
      case Phase::shared_down: return {raised_by(Phase::shared_up, token_tile), shared_inner_parts};
      case Phase::down: return {raised_by(Phase::up, token_tile), inner_parts};
      case Phase::sum:
        return {raised_by(Phase::down, 0), (*this)[Phase::shared_down] + (*this)[Phase::down] * token_tiles};
      default: return {};
    }
  }

  EX_HD int raised_by(Phase phase, int token_tile) const {
    if (phase == Phase::shared_up) return kPhases + token_tile;
    if (phase == Phase::up) return kPhases + shared_token_tiles + token_tile;
    return static_cast<int>(phase == Phase::shared_down ? Phase::down : phase);
  }

  int signals(int most_token_tiles) const { return raised_by(Phase::up, most_token_tiles); }

 private:
  EX_HD Need all_of(Phase phase) const { return {static_cast<int>(phase), (*this)[phase]}; }
};

}  // namespace expertly::mega
