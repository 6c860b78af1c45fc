#include <gmock/gmock.h>

#include <set>

#include "support/backend_test.h"

namespace expertly::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::Pointwise;
using Scoring = Routing::Scoring;
using GroupScore = Routing::GroupScore;

class Route : public BackendTest {
 protected:
  // Token t is `inputs[t]` in column 0, and the router's column 0 holds the logits.
  reference::Choice route(const Routing& rule, const Vector& logits, const Vector& correction = {},
                          const Vector& logit_bias = {}, const Vector& inputs = {1}) {
    Vector router(logits.size() * 8);
    for (size_t e = 0; e < logits.size(); ++e) router[8 * e] = logits[e];
    Vector x(inputs.size() * 8);
    for (size_t t = 0; t < inputs.size(); ++t) x[8 * t] = inputs[t];
    const int experts = static_cast<int>(logits.size());
    const size_t pairs = inputs.size() * rule.top_k;
    const RouteOp op{rule,
                     experts,
                     encode({.format = Format::bf16_pair, .rows = experts, .cols = 8}, router).weights,
                     logit_bias.empty() ? nullptr : upload(cast_to<float>(logit_bias)),
                     correction.empty() ? nullptr : upload(cast_to<float>(correction)),
                     static_cast<int>(inputs.size()),
                     upload(cast_to<bf16>(x)),
                     unwritten<int>(pairs),
                     unwritten<float>(pairs)};
    run(op);
    return {download(op.ids, pairs), read(op.weights, pairs)};
  }
};

TEST_P(Route, MatchesTheReferenceUnderRandomRules) {
  for (int trial = 0; trial < 150; ++trial) {
    Routing rule{.scoring = static_cast<Scoring>(trial % 3),
                 .normalize = random_int(0, 1) == 1,
                 .scale = 2.5,
                 .groups = 1 << random_int(0, 3),
                 .group_score = static_cast<GroupScore>(random_int(0, 1)),
                 .soft_cap = trial % 5 == 0 ? 3.0F : 0.0F};
    const int group_size = random_int(2, 128);
    rule.top_groups = random_int(1, rule.groups);
    rule.top_k = random_int(1, std::min(Routing::kMaxTopK, group_size * rule.top_groups));
    const size_t experts = static_cast<size_t>(group_size) * rule.groups;
    const Vector logits = random(experts);
    const Vector bias = random(experts, 0.5);
    const Vector correction = trial % 2 ? random(experts, 0.1) : Vector(experts);
    Vector biased = logits;
    for (size_t e = 0; e < experts; ++e) biased[e] += bias[e];

    const reference::Choice actual = route(rule, logits, correction, bias);
    const reference::Choice expected = reference::route(rule, biased, correction);
    ASSERT_EQ(actual.ids, expected.ids) << "trial " << trial;
    ASSERT_LT(reference::relative_error(actual.weights, expected.weights), 1e-5) << "trial " << trial;
  }
}

TEST_P(Route, GivesThePublishedWeights) {
  const Vector logits = {2, 1, 0.5, 0, -1, -2};
  const auto near = [](double first, double second) {
    return Pointwise(DoubleNear(1e-5), Vector{first, second});
  };
  EXPECT_THAT(route({.top_k = 2}, logits).weights, near(0.557275, 0.205010));
  EXPECT_THAT(route({.top_k = 2, .normalize = true}, logits).weights, near(0.731059, 0.268941));
  EXPECT_THAT(route({2, Scoring::sigmoid, true}, logits).weights, near(0.546449, 0.453551));
  EXPECT_THAT(route({2, Scoring::sqrt_softplus, true, 1.5}, logits).weights, near(0.839971, 0.660029));
}

TEST_P(Route, BreaksTiesTowardsTheLowerIndex) {
  EXPECT_THAT(route({.top_k = 2}, {1, 3, 3, 3}).ids, ElementsAre(1, 2));
  EXPECT_THAT(route({.top_k = 2, .groups = 4, .top_groups = 1}, {0, 0, 1, 0, 0, 1, 1, 1}).ids,
              ElementsAre(2, 3));
  const std::vector<int> ids = route({.top_k = 8}, Vector(384), {}, {}, Vector(4096, 1)).ids;
  for (size_t i = 0; i < ids.size(); ++i) ASSERT_EQ(ids[i], i % 8);
}

TEST_P(Route, NeverPicksFromADroppedGroup) {
  const reference::Choice choice =
      route({2, Scoring::sigmoid, true, 1, 2, 1, GroupScore::top2_sum}, Vector(4), {-1, -1.1, -2, -2.1});
  EXPECT_THAT(choice.ids, ElementsAre(0, 1));
  EXPECT_THAT(choice.weights, ElementsAre(0.5, 0.5));
}

TEST_P(Route, KeepsMorePrecisionThanBf16) {
  EXPECT_THAT(route({2, Scoring::sigmoid}, Vector(4), {7, 7.004, 7.008, 7.012}).ids, ElementsAre(3, 2));
  EXPECT_THAT(route({}, {1, 1 + 0x1p-9}).ids, ElementsAre(1));
  EXPECT_THAT(route({1, Scoring::sigmoid}, {20, 30}).ids, ElementsAre(1));
}

TEST_P(Route, ReachesTheHighestIds) {
  for (const int experts : {512, 513, 896, 1024}) {
    Vector logits;
    for (int e = 0; e < experts; ++e) logits.push_back(e / 100.0);
    const std::vector<int> ids = route({.top_k = 22}, logits).ids;
    for (int slot = 0; slot < 22; ++slot) EXPECT_EQ(ids[slot], experts - 1 - slot);
  }
}

TEST_P(Route, ConfinesDegenerateScoresToTheirRow) {
  const Vector logits = random(16);
  const Vector correction = random(16);
  for (const Scoring scoring : {Scoring::softmax, Scoring::sigmoid, Scoring::sqrt_softplus}) {
    const Routing rule{4, scoring, true, 1, 4, 2, GroupScore::top2_sum};
    const reference::Choice mixed = route(rule, logits, correction, {}, {1, NAN, INFINITY, -INFINITY, 1e38});
    EXPECT_EQ(slice(mixed.weights, 0, 4), route(rule, logits, correction).weights);
    for (auto first = mixed.ids.begin(); first != mixed.ids.end(); first += 4) {
      const std::set<int> ids(first, first + 4);
      EXPECT_TRUE(ids.size() == 4 && *ids.begin() >= 0 && *ids.rbegin() < 16);
    }
  }
}

EX_ON_EVERY_BACKEND(Route);

}  // namespace
}  // namespace expertly::testing
