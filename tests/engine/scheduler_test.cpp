#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "ops/ops.h"

namespace expertly {
namespace {

Sequence request(int64_t id, int prompt, int max_length) {
  return {.id = id, .tokens = std::vector<int>(prompt), .max_length = max_length};
}

// What the engine does with a step. Returns the sequences that finished.
std::vector<int64_t> advance(Scheduler& scheduler, const std::vector<Chunk>& chunks) {
  std::vector<int64_t> finished;
  for (const Chunk& chunk : chunks) {
    Sequence& sequence = *chunk.sequence;
    if (chunk.reaches_end()) sequence.tokens.push_back(0);
    sequence.cached += chunk.tokens;
    if (std::ssize(sequence.tokens) == sequence.max_length) finished.push_back(sequence.id);
  }
  for (const int64_t id : finished) scheduler.remove(id);
  return finished;
}

void expect_within(const Limits& limits, const std::vector<Chunk>& chunks) {
  int tokens = 0;
  std::set<int> pages;
  for (const auto& [sequence, count] : chunks) {
    tokens += count;
    EXPECT_GE(count, 1);
    EXPECT_LE(sequence->cached + count, std::ssize(sequence->tokens));
    EXPECT_LE(sequence->cached + count, std::ssize(sequence->pages) * kPageTokens);
    for (const int page : sequence->pages) {
      EXPECT_TRUE(page > 0 && page < limits.pages) << "page " << page;
      EXPECT_TRUE(pages.insert(page).second) << "two sequences share page " << page;
    }
  }
  EXPECT_LE(tokens, limits.step_tokens);
  EXPECT_LE(std::ssize(chunks), limits.sequences);
}

TEST(Scheduler, ServesRandomTrafficInOrderAndWithinItsLimits) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 generator(seed);
    const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(generator); };
    const Limits limits{draw(8, 200), draw(1, 8), draw(2, 12)};
    Scheduler scheduler(limits);
    std::set<int64_t> unfinished;
    std::set<int64_t> started;
    int64_t next_id = 0;
    while (next_id < 30 || scheduler.busy()) {
      while (next_id < 30 && draw(0, 3) == 0) {
        const int length = draw(2, (limits.pages - 1) * kPageTokens);
        unfinished.insert(next_id);
        scheduler.add(request(next_id++, std::max(1, length - draw(1, 20)), length));
      }
      if (draw(0, 15) == 0) {
        const int victim = draw(0, 30);  // it may have finished, or not yet have come
        scheduler.remove(victim);
        unfinished.erase(victim);
      }

      const std::vector<Chunk> chunks = scheduler.next_step();
      ASSERT_EQ(chunks.empty(), unfinished.empty());
      expect_within(limits, chunks);
      // A step holds exactly the oldest sequences, and leaves out none that has started.
      auto oldest = unfinished.begin();
      for (const Chunk& chunk : chunks) {
        ASSERT_EQ(chunk.sequence->id, *oldest++);
        started.insert(chunk.sequence->id);
      }
      EXPECT_TRUE(oldest == unfinished.end() || !started.contains(*oldest));
      for (const int64_t id : advance(scheduler, chunks)) unfinished.erase(id);
    }
    EXPECT_TRUE(unfinished.empty());
    EXPECT_EQ(scheduler.free_pages(), limits.pages - 1);
  }
}

TEST(Scheduler, ReadsALongPromptInChunksBesideThoseThatDecode) {
  Scheduler scheduler({.step_tokens = 10, .sequences = 4, .pages = 8});
  scheduler.add(request(0, 3, 20));
  scheduler.add(request(1, 20, 30));
  std::vector<std::pair<int, int>> steps;
  for (int step = 0; step < 4; ++step) {
    const std::vector<Chunk> chunks = scheduler.next_step();
    ASSERT_EQ(chunks.size(), 2);
    steps.emplace_back(chunks[0].tokens, chunks[1].tokens);
    advance(scheduler, chunks);
  }
  EXPECT_EQ(steps, (std::vector<std::pair<int, int>>{{3, 7}, {1, 9}, {1, 4}, {1, 1}}));
}

}  // namespace
}  // namespace expertly
