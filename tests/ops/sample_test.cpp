#include <algorithm>

#include "support/backend_test.h"

namespace expertly::testing {
namespace {

class Sampling : public BackendTest {
 protected:
  // One draw at each of `rows` positions.
  std::vector<Sample> draw(const Vector& logits, SampleRule rule, int rows = 1) {
    Vector repeated;
    std::vector<SampleRule> rules;
    for (rule.position = 0; rule.position < rows; ++rule.position) {
      append(repeated, logits);
      rules.push_back(rule);
    }
    const SampleOp op{rows, static_cast<int>(logits.size()), upload(cast_to<float>(repeated)), upload(rules),
                      unwritten<Sample>(rows)};
    run(op);
    return download(op.samples, rows);
  }

  Vector distinct_logits(size_t count) {
    Vector logits = random(count, 2);
    for (size_t i = 0; i < count; ++i) logits[i] += 1e-5 * static_cast<double>(i % 97);
    return logits;
  }
};

TEST_P(Sampling, GreedyTakesTheFirstOfTheLikeliest) {
  Vector logits = random(49155);
  logits[49154] = logits[30000] = 9;
  logits[7] = -INFINITY;
  const Sample sample = draw(logits, {})[0];
  EXPECT_EQ(sample.token, 30000);
  EXPECT_NEAR(sample.logprob, std::log(reference::sampling_distribution(logits, {.temperature = 1})[30000]),
              1e-4);
}

TEST_P(Sampling, DrawsFollowTheTruncatedSoftmax) {
  constexpr int kDraws = 3000;
  const Vector logits = distinct_logits(50);
  for (const SampleRule& rule :
       {SampleRule{1}, {0.5, 1, 0, 0, 1}, {2, 1, 5, 0, 2}, {1.5, 0.8, 0, 0, 3}, {3, 0.6, 20, 0, 4}}) {
    Vector counts(logits.size());
    for (const Sample& sample : draw(logits, rule, kDraws)) ++counts.at(sample.token);
    const Vector expected = reference::sampling_distribution(logits, rule);
    for (size_t token = 0; token < logits.size(); ++token) {
      const double mean = kDraws * expected[token];
      EXPECT_NEAR(counts[token], mean, mean > 0 ? 4 * std::sqrt(mean) + 2 : 0)
          << "seed " << rule.seed << ", token " << token;
    }
  }
}

TEST_P(Sampling, CutOffsHoldInALargeVocabulary) {
  const Vector logits = distinct_logits(20011);
  const int likeliest = static_cast<int>(std::ranges::max_element(logits) - logits.begin());
  for (const SampleRule& rule : {SampleRule{1e-30F}, {1e6, 1, 1}, {1, 1e-6F}}) {
    for (const Sample& sample : draw(logits, rule, 4)) EXPECT_EQ(sample.token, likeliest);
  }
  const SampleRule rule{5, 0.5, 300};
  const Vector allowed = reference::sampling_distribution(logits, rule);
  for (const Sample& sample : draw(logits, rule, 64)) EXPECT_GT(allowed.at(sample.token), 0);
}

TEST_P(Sampling, ReportsLogitsThatAreNotFinite) {
  for (const double broken : {double{NAN}, double{INFINITY}}) {
    const Sample sample = draw({0, 5, broken, 1}, {1, 0.9, 2})[0];
    EXPECT_TRUE(std::isnan(sample.logprob));
    EXPECT_EQ(sample.token, 2);
  }
}

EX_ON_EVERY_BACKEND(Sampling);

}  // namespace
}  // namespace expertly::testing
