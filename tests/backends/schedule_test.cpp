#include "backends/cuda/schedule.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace expertly::gpu {
namespace {

// Checks that each (token, row tile) falls in exactly one tile, of the right expert.
void check_cover(const Schedule& schedule, const std::vector<int>& expert_of_token, int dense_tokens = 0) {
  std::vector<int> visits(expert_of_token.size() * schedule.row_tiles);
  std::map<int, int> first_tokens;
  for (int index = 0; index < schedule.tiles(); ++index) {
    const Tile tile = schedule.tile(index, schedule.band_of(index));
    ASSERT_TRUE(tile.tokens > 0 && tile.tokens <= schedule.tile_tokens && tile.row_tile < schedule.row_tiles);
    ASSERT_EQ(first_tokens.try_emplace(tile.token_tile, tile.first_token).first->second, tile.first_token);
    const Tile first = schedule.first_tile_of(tile.token_tile);
    ASSERT_TRUE(first.first_token == tile.first_token && first.tokens == tile.tokens && first.row_tile == 0);
    for (int i = 0; i < tile.tokens; ++i) {
      const size_t token = tile.expert * dense_tokens + tile.first_token + i;
      ASSERT_EQ(expert_of_token.at(token), tile.expert);
      ++visits[token * schedule.row_tiles + tile.row_tile];
    }
  }
  EXPECT_EQ(visits, std::vector<int>(visits.size(), 1));
  EXPECT_EQ(first_tokens.size(), schedule.token_tiles());
}

TEST(Schedule, CoversSortedTokensExactlyOnce) {
  std::mt19937 generator(1);
  const auto below = [&](int limit) { return static_cast<int>(generator() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    const int tile_tokens = 32 << below(4);
    std::vector<int> expert_of_token;
    std::vector<Band> bands;
    for (int expert = 0; expert < 6; ++expert) {
      const Band all{expert, static_cast<int>(expert_of_token.size()), below(1 << below(13)),
                     static_cast<int>(bands.size())};
      for (int tile = 0; tile < ceil_div(all.tokens, tile_tokens); ++tile)
        bands.push_back(all.containing(tile, tile_tokens));
      expert_of_token.insert(expert_of_token.end(), all.tokens, expert);
    }
    int token_tiles = static_cast<int>(bands.size());
    bands.emplace_back();
    check_cover({{bands.data(), &token_tiles}, 0, 6, 1 + below(5), tile_tokens, 8 << below(3)},
                expert_of_token);
  }
}

TEST(Schedule, CoversDenseTokensOnceForEachMatrix) {
  for (const int tokens : {1, 32, 33, 257, 1000}) {
    std::vector<int> expert_of_token;
    for (int expert = 0; expert < 3; ++expert) expert_of_token.insert(expert_of_token.end(), tokens, expert);
    check_cover({{}, tokens, 3, 4, 32, 8}, expert_of_token, tokens);
  }
}

TEST(Schedule, GivesASingleTokensSlotsATileEach) {
  const std::vector<int> ids = {4, -1, 4, 9};
  check_cover({{.ids = ids.data()}, 4, 6, 3, 16, 8}, {4, 0, 4, 5});
}

TEST(Schedule, LeavesNoRoundThin) {
  EXPECT_EQ(Schedule::busy_blocks(0, 132), 0);
  EXPECT_EQ(Schedule::busy_blocks(100, 132), 100);
  EXPECT_EQ(Schedule::busy_blocks(140, 132), 70);
}

}  // namespace
}  // namespace expertly::gpu
