#include "engine/expert_log.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace expertly {
namespace {

TEST(ExpertLog, KeepsAndCountsTheIdsOfShortStepsAndLongOnes) {
  constexpr int kLayers = 11;
  constexpr int kExperts = 20;
  constexpr int kTopK = 6;
  constexpr size_t kEach = size_t{kLayers} * kTopK;
  std::mt19937 generator(1);
  for (const size_t count : {0, 3, 5000}) {
    std::vector<int> slots(count);
    std::iota(slots.begin(), slots.end(), 70);
    std::ranges::shuffle(slots, generator);
    std::vector<uint16_t> ids(count * kEach);
    std::vector<int64_t> load(size_t{kLayers} * kExperts);
    for (size_t i = 0; i < ids.size(); ++i) {
      ids[i] = generator() % (kExperts + 1);  // the last is out of range
      if (ids[i] < kExperts && i / kEach % 3 > 0) ++load[i % kEach / kTopK * kExperts + ids[i]];
    }
    std::vector<ExpertLog::Token> tokens;
    tokens.reserve(count);
    for (size_t t = 0; t < count; ++t) tokens.push_back({slots[t], &ids[t * kEach], t % 3 > 0});

    ExpertLog log(kLayers, kExperts, kTopK);
    log.add(tokens);
    EXPECT_EQ(log.load(false), load);
    for (const ExpertLog::Token& token : tokens)
      ASSERT_TRUE(std::ranges::equal(log.at(token.slot), std::span(token.ids, kEach)));
  }
}

}  // namespace
}  // namespace expertly
