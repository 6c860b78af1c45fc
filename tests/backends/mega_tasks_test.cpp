#include <gtest/gtest.h>

#include <map>
#include <random>

#include "backends/mega/tasks.h"

namespace expertly::mega {
namespace {

// Blocks that finish their tasks in any order must each find, at the worst, that the earlier tasks are
// enough. That is what rules out a hang. And nothing less may be enough, or a task would read what is not yet
// written.
TEST(MegaTasks, NeedAllOfTheirInputsAndOnlyEarlierTasks) {
  std::mt19937 generator(1);
  const auto below = [&](int limit) { return static_cast<int>(generator() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    TaskList tasks{.shared_token_tiles = below(3),
                   .shared_inner_parts = 1 + below(4),
                   .inner_parts = 1 + below(4),
                   .shared_quantized = below(2) > 0};
    const int token_tiles = below(9);
    const int down_tiles = tasks[Phase::down] = 1 + below(3);
    tasks[Phase::up] = tasks.inner_parts;
    tasks[Phase::shared_up] = tasks.shared_token_tiles * tasks.shared_inner_parts;
    tasks[Phase::shared_down] = tasks.shared_token_tiles * down_tiles;
    tasks[Phase::router] = tasks[Phase::route] = below(3);
    tasks[Phase::quantize] = below(3);
    tasks[Phase::sort] = below(3);
    tasks[Phase::sum] = 1 + below(3);
    const int band = 1 + below(3);  // in token tiles, which change fastest within it
    if (trial % 2 == 1) {
      tasks[Phase::offer] = below(3);
      tasks[Phase::dispatch_barrier] = tasks[Phase::combine_barrier] = 1;
      tasks[Phase::gather] = below(3);
      tasks[Phase::gather_barrier] = tasks[Phase::gather] > 0 ? 1 : 0;
      tasks[Phase::pull] = 1 + below(4);
      tasks.pull_lead = band + below(3);
    }
    const auto token_tile_of = [&](Phase phase, int index) {
      if (phase == Phase::shared_up) return index / tasks.shared_inner_parts;
      if (phase == Phase::pull) return index / tasks[Phase::pull];
      if (phase != Phase::up) return index / down_tiles;
      const int first = index / tasks[Phase::up] / band * band;
      return first + (index - first * tasks[Phase::up]) % std::min(band, token_tiles - first);
    };

    std::map<int, int> raised;
    std::map<Phase, int> next_index;
    std::vector<Need> needs;
    for (int number = 0;; ++number) {
      if (number == tasks.first_routed()) needs.push_back(tasks.token_tiles_known());
      const auto [phase, index] = tasks.task_at(number, number < tasks.first_routed() ? -1 : token_tiles);
      ASSERT_EQ(index, next_index[phase]++);
      if (phase == Phase::done) break;
      const int token_tile = token_tile_of(phase, index);
      const Need need = tasks.need_of(phase, token_tile, token_tiles);
      ASSERT_GE(raised[need.signal], need.count);
      // The first product goes on to raise the signal that its pulls did.
      if (phase == Phase::up && tasks.across_ranks()) {
        ASSERT_EQ(need.signal, tasks.raised_by(Phase::pull, token_tile));
        ASSERT_EQ(need.count, tasks[Phase::pull]);
      } else {
        needs.push_back(need);
      }
      ASSERT_LT(tasks.raised_by(phase, token_tile), kPhases + tasks.shared_token_tiles + token_tiles);
      ++raised[tasks.raised_by(phase, token_tile)];
    }
    for (const Need& need : needs) ASSERT_TRUE(need.count == 0 || need.count == raised[need.signal]);
    for (const Phase phase : {Phase::pull, Phase::up, Phase::down})
      ASSERT_EQ(next_index[phase], tasks[phase] * token_tiles);
  }
}

}  // namespace
}  // namespace expertly::mega
