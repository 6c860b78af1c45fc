// A whole MoE layer as one numbered list of tasks. Each task needs only tasks with lower numbers, and thread
// blocks claim the numbers in order from one counter. So whatever a block waits for is already in the hands
// of a running block, and the kernel finishes on any number of SMs.
//
// Tasks synchronise through signals: counters that a task raises when its results are in memory. A tile of
// the second GEMM waits only for the first GEMM's tiles of the same tokens.
//
// Across ranks (ops/peers.h), the rank barriers also wait for the peers. Each first tells them that this rank
// has come, which takes only earlier tasks, so no two ranks wait for each other.
#pragma once

#include "core/common.h"

namespace expertly::mega {

// The phases, in the list's order. The shared expert's first GEMM needs no routing, so it runs meanwhile.
enum class Phase : uint8_t {
  router,
  quantize,
  route,
  offer,  // across ranks only, like the rank barriers, `pull` and `gather`
  dispatch_barrier,
  sort,
  shared_up,
  pull,  // these tasks lie among those of `up`, so that tokens travel while others are multiplied
  up,
  shared_down,
  down,
  combine_barrier,
  sum,
  gather_barrier,
  gather,
  done,
};
constexpr int kPhases = static_cast<int>(Phase::done);

constexpr int kPulls = 4;  // for each token tile

EX_HD constexpr bool is_rank_barrier(Phase phase) {
  return phase == Phase::dispatch_barrier || phase == Phase::combine_barrier ||
         phase == Phase::gather_barrier;
}

// What a task waits for: a signal that has been raised `count` times.
struct Need {
  int signal, count;
};

struct TaskId {
  Phase phase;
  int index;
};

struct TaskList {
  int counts[kPhases];  // each phase's tasks; `pull`, `up` and `down` count those of one token tile
  int shared_token_tiles;
  int shared_inner_parts, inner_parts;  // how often the first GEMM raises a token tile's signal
  bool shared_quantized;                // the shared expert reads the quantised tokens
  int pull_lead;                        // in token tiles: at least those of a band

  EX_HD int& operator[](Phase phase) { return counts[static_cast<int>(phase)]; }
  EX_HD int operator[](Phase phase) const { return counts[static_cast<int>(phase)]; }

  EX_HD bool across_ranks() const { return (*this)[Phase::pull] > 0; }
  EX_HD Phase last() const { return (*this)[Phase::gather] > 0 ? Phase::gather : Phase::sum; }

  // The sort decides how many token tiles the routed GEMMs have. Earlier tasks do not depend on that.
  EX_HD int first_routed() const {
    int first = 0;
    EX_UNROLL for (int i = 0; i < static_cast<int>(Phase::pull); ++i) first += counts[i];
    return first;
  }
  EX_HD Need token_tiles_known() const {
    return all_of((*this)[Phase::sort] > 0 ? Phase::sort : Phase::route);
  }

  // The task with this number. Past the end its phase is `done`, and the index counts on.
  EX_HD TaskId task_at(int number, int token_tiles) const {
    if (number < first_routed()) return task_among<Phase::router, Phase::shared_up>(number, 0);
    number -= first_routed();
    const int first_gemm = ((*this)[Phase::pull] + (*this)[Phase::up]) * token_tiles;
    if (number >= first_gemm)
      return task_among<Phase::shared_down, Phase::done>(number - first_gemm, token_tiles);
    return across_ranks() ? pull_or_up(number, token_tiles) : TaskId{Phase::up, number};
  }

  EX_HD Need need_of(Phase phase, int token_tile, int token_tiles) const {
    const Need tokens_ready{raised_by(Phase::offer, 0), (*this)[Phase::quantize] + (*this)[Phase::offer]};
    const Need multiplied{raised_by(Phase::down, 0),
                          (*this)[Phase::shared_down] + (*this)[Phase::down] * token_tiles};
    const Need pulled{raised_by(Phase::up, token_tile), (*this)[Phase::pull]};
    switch (phase) {
      case Phase::route: return all_of(Phase::router);
      case Phase::offer: return all_of(Phase::route);
      case Phase::dispatch_barrier: return tokens_ready;
      case Phase::sort: return across_ranks() ? all_of(Phase::dispatch_barrier) : all_of(Phase::route);
      case Phase::shared_up: return shared_quantized ? tokens_ready : Need{};
      case Phase::up: return across_ranks() ? pulled : tokens_ready;
      case Phase::shared_down: return {raised_by(Phase::shared_up, token_tile), shared_inner_parts};
      case Phase::down: return {pulled.signal, pulled.count + inner_parts};
      case Phase::combine_barrier: return multiplied;
      case Phase::sum: return across_ranks() ? all_of(Phase::combine_barrier) : multiplied;
      case Phase::gather_barrier: return all_of(Phase::sum);
      case Phase::gather: return all_of(Phase::gather_barrier);
      default: return {};
    }
  }

  EX_HD int raised_by(Phase phase, int token_tile) const {
    if (phase == Phase::shared_up) return kPhases + token_tile;
    if (phase == Phase::pull || phase == Phase::up) return kPhases + shared_token_tiles + token_tile;
    return static_cast<int>(phase == Phase::shared_down ? Phase::down
                            : phase == Phase::offer     ? Phase::quantize
                                                        : phase);
  }

 private:
  EX_HD Need all_of(Phase phase) const { return {static_cast<int>(phase), (*this)[phase]}; }

  template <Phase kFirst, Phase kLast>
  EX_HD TaskId task_among(int number, int token_tiles) const {
    EX_UNROLL for (int i = static_cast<int>(kFirst); i < static_cast<int>(kLast); ++i) {
      const int count = counts[i] * (static_cast<Phase>(i) == Phase::down ? token_tiles : 1);
      if (number < count) return {static_cast<Phase>(i), number};
      number -= count;
    }
    return {kLast, number};
  }

  // The leading token tiles are pulled first. From then on, one is pulled for each that is multiplied.
  EX_HD TaskId pull_or_up(int number, int token_tiles) const {
    const int pulls = (*this)[Phase::pull];
    const int both = pulls + (*this)[Phase::up];
    if (number < min(pull_lead, token_tiles) * pulls) return {Phase::pull, number};
    const int past_lead = max(number - pull_lead * pulls, 0);
    const int pulled = pull_lead + past_lead / both;
    if (pulled < token_tiles && past_lead % both < pulls)
      return {Phase::pull, pulled * pulls + past_lead % both};
    return {Phase::up, number - min(pulled + 1, token_tiles) * pulls};
  }
};

}  // namespace expertly::mega
