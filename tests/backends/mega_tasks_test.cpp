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
  for (int trial = 0; trial < 500; ++trial) {
    TaskList tasks{.shared_token_tiles = below(3),
                   .shared_inner_parts = 1 + below(4),
                   .inner_parts = 1 + below(4),
                   .shared_quantized = below(2) > 0};
    const int token_tiles = below(6);
    const int down_tiles = tasks[Phase::down] = 1 + below(3);
    tasks[Phase::up] = tasks.inner_parts;
    tasks[Phase::shared_up] = tasks.shared_token_tiles * tasks.shared_inner_parts;
    tasks[Phase::shared_down] = tasks.shared_token_tiles * down_tiles;
    tasks[Phase::router] = tasks[Phase::route] = below(3);
    tasks[Phase::quantize] = below(3);
    tasks[Phase::sort] = below(3);
    tasks[Phase::sum] = 1 + below(3);

    std::map<int, int> raised;
    std::vector<Need> needs;
    for (int number = 0;; ++number) {
      if (number == tasks.first_routed()) needs.push_back(tasks.token_tiles_known());
      const auto [phase, index] = tasks.place_of(number, number < tasks.first_routed() ? -1 : token_tiles);
      if (phase == Phase::done) break;
      const int token_tile = index / (phase == Phase::up          ? tasks.inner_parts
                                      : phase == Phase::shared_up ? tasks.shared_inner_parts
                                                                  : down_tiles);
      const Need need = needs.emplace_back(tasks.need_of(phase, token_tile, token_tiles));
      ASSERT_GE(raised[need.signal], need.count);
      ASSERT_LT(tasks.raised_by(phase, token_tile), tasks.signals(token_tiles));
      ++raised[tasks.raised_by(phase, token_tile)];
    }
    for (const Need& need : needs) ASSERT_TRUE(need.count == 0 || need.count == raised[need.signal]);
  }
}

}  // namespace
}  // namespace expertly::mega
