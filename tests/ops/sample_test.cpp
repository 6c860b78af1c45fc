#include <algorithm>
#include <bit>
#include <numeric>

#include "support/backend_test.h"

namespace expertly::testing {
namespace {

class Sampling : public BackendTest {
 protected:
  // One draw at each of `rows` positions, from the rule's own on.
  std::vector<Sample> draw(const Vector& logits, SampleRule rule, int rows = 1) {
    std::vector<SampleRule> rules;
    for (; std::ssize(rules) < rows; ++rule.position) rules.push_back(rule);
    return sample(logits, rules);
  }

  // Every row has the same logits. Leaves the operation in op_, and the first row's report in report_.
  std::vector<Sample> sample(const Vector& logits, std::vector<SampleRule> rules) {
    const int rows = static_cast<int>(rules.size());
    const int vocab = static_cast<int>(logits.size());
    const std::vector<float> row = cast_to<float>(logits);
    std::vector<float> repeated;
    for (int i = 0; i < rows; ++i) {
      repeated.insert(repeated.end(), row.begin(), row.end());
      rules[i].place = i;
      if (const size_t bytes = rules[i].report.bytes(vocab))
        rules[i].report.results = unwritten<std::byte>(bytes);
    }
    report_ = rules.front().report;
    op_ = {rows,
           vocab,
           upload(repeated),
           upload(rules),
           unwritten<Slice>(2 * rows * slices_of(vocab)),
           unwritten<Sample>(rows),
           unwritten<int>(rows),
           op_.words ? unwritten<float>(repeated.size()) : nullptr,
           op_.words,
           op_.history};
    run(op_);
    return download(op_.samples, rows);
  }

  void expect_draws_to_follow(const Vector& logits, const SampleRule& rule) {
    constexpr int kDraws = 2000;
    Vector counts(logits.size());
    for (const Sample& sample : draw(logits, rule, kDraws)) ++counts.at(sample.token);
    Vector expected = reference::sampling_distribution(logits, rule);
    const double least = rule.min_p * std::ranges::max(expected);
    std::ranges::replace_if(expected, [&](double share) { return share < least; }, 0);
    const double total = std::accumulate(expected.begin(), expected.end(), 0.0);
    for (size_t token = 0; token < logits.size(); ++token) {
      const double mean = kDraws * expected[token] / total;
      EXPECT_NEAR(counts[token], mean, mean > 0 ? 4 * std::sqrt(mean) + 2 : 0)
          << "seed " << rule.seed << ", token " << token;
    }
  }

  std::vector<bool> candidates(int vocab) {
    const std::vector<uint32_t> words = download(report_.candidates(), ceil_div(vocab, 32));
    std::vector<bool> kept(vocab);
    for (int token = 0; token < vocab; ++token) kept[token] = words[token / 32] >> token % 32 & 1;
    return kept;
  }

  SampleOp op_;
  SampleReport report_;

  Vector distinct_logits(size_t count) {
    Vector logits = random(count, 2);
    for (size_t i = 0; i < count; ++i) logits[i] += 1e-5 * static_cast<double>(i % 97);
    return logits;
  }
};

TEST_P(Sampling, GreedyTakesTheFirstOfTheGreatest) {
  Vector logits = random(49155);
  logits[49154] = logits[30000] = 9;
  logits[7] = -INFINITY;
  const Sample sample = draw(logits, {})[0];
  EXPECT_EQ(sample.token, 30000);
  EXPECT_NEAR(sample.logprob, std::log(reference::sampling_distribution(logits, {.temperature = 1})[30000]),
              1e-4);
}

TEST_P(Sampling, DrawsFollowTheTruncatedSoftmax) {
  const Vector few = distinct_logits(50);
  Vector spread(3 * Slice::kTokens + 7, -60);  // unevenly, over several slices
  for (size_t i = 0; i < few.size(); ++i) spread[i * i * 5 / 4 + 77] = few[i];
  for (const SampleRule& rule : {SampleRule{1},
                                 {0.5, 1, 0, 0, 1},
                                 {2, 1, 5, 0, 2},
                                 {1.5, 0.8, 0, 0, 3},
                                 {3, 0.6, 20, 0, 4},
                                 {2, 1, 2, 0, 5},
                                 {2, 1, 0, 0, 6, 0.3},
                                 {2, 0.7, 30, 0, 7, 0.4}}) {
    expect_draws_to_follow(few, rule);
    expect_draws_to_follow(spread, rule);
  }
}

TEST_P(Sampling, ARowsBitsDoNotDependOnTheOtherRows) {
  const Vector logits = distinct_logits(20011);
  std::vector<SampleRule> rules(24);
  for (int i = 0; i < 24; ++i) rules[i] = {0.5F * (i % 4), i % 2 ? 0.5F : 1, i % 3 * 15, i, 9};
  const std::vector<Sample> together = sample(logits, rules);
  for (size_t i = 0; i < rules.size(); ++i) {
    const Sample alone = sample(logits, {rules[i]})[0];
    EXPECT_EQ(std::pair(alone.token, alone.logprob), std::pair(together[i].token, together[i].logprob));
  }
}

TEST_P(Sampling, ListsTheTopTokensAndScoresAGivenOne) {
  Vector logits = random(151936);
  logits[5] = logits[6] = logits[151935] = 7;
  const Vector shares = reference::sampling_distribution(logits, {.temperature = 1});
  const Sample given =
      draw(logits, {.temperature = 2, .given = 4321, .report = {.with_rank = true, .top_count = 20}})[0];
  EXPECT_EQ(given.token, 4321);
  EXPECT_NEAR(given.logprob, std::log(shares[4321]), 1e-5);
  EXPECT_EQ(download(report_.rank(), 1)[0],
            1 + std::ranges::count_if(logits, [&](double logit) { return logit > logits[4321]; }) +
                std::count(logits.begin(), logits.begin() + 4321, logits[4321]));
  for (const Sample& listed : download(report_.top_logprobs(), 20)) {
    const auto best = std::ranges::max_element(logits);
    EXPECT_EQ(listed.token, best - logits.begin());
    EXPECT_NEAR(listed.logprob, std::log(shares[best - logits.begin()]), 1e-5);
    *best = -INFINITY;
  }
}

TEST_P(Sampling, AdjustmentsChangeTheDrawAndNotItsLogprob) {
  constexpr int kVocab = 20011;
  constexpr int kPrompt = 70;
  constexpr int kLength = 150;
  const Vector logits = random(kVocab, 2);
  std::vector<int> words = {3, 1, 2, 20010, std::bit_cast<int>(2.5F), 8192, std::bit_cast<int>(-1.0F)};
  for (int i = 0; i < ceil_div(kVocab, 32); ++i)
    words.push_back(random_int(INT32_MIN, INT32_MAX) | 0x04000001);
  std::vector<int> history(4 * kPageTokens, 1);
  std::vector<int> in_prompt(kVocab), in_output(kVocab);
  for (int i = 0; i < kLength; ++i) {
    const int token = random_int(0, 78) * 256;
    history[words[i / kPageTokens] * kPageTokens + i % kPageTokens] = token;
    ++(i < kPrompt ? in_prompt : in_output)[token];
  }
  op_.words = upload(words);
  op_.history = upload(history);
  const Sample drawn =
      draw(logits, {.position = kLength, .adjustment = {0.5, 0.25, 2, kPrompt, 0, 3, 2, 7}})[0];

  Vector expected = logits;
  expected[20010] += 2.5;
  expected[8192] -= 1;
  for (int token = 0; token < kVocab; ++token) {
    double& logit = expected[token];
    if (in_prompt[token] + in_output[token] > 0) logit *= logit > 0 ? 0.5 : 2;
    if (in_output[token] > 0) logit -= 0.5 + 0.25 * in_output[token];
    if ((words[7 + token / 32] >> token % 32 & 1) == 0) logit = -INFINITY;
  }
  EXPECT_EQ(download(op_.adjusted, kVocab), cast_to<float>(expected));
  EXPECT_EQ(drawn.token, std::ranges::max_element(expected) - expected.begin());
  EXPECT_EQ(drawn.logprob, draw(logits, {.given = drawn.token})[0].logprob);
}

TEST_P(Sampling, CutOffsHoldInALargeVocabulary) {
  const Vector logits = distinct_logits(20011);
  const int best = static_cast<int>(std::ranges::max_element(logits) - logits.begin());
  for (const SampleRule& rule : {SampleRule{1e-30F}, {1e6, 1, 1}, {1, 1e-6F}}) {
    for (const Sample& sample : draw(logits, rule, 4)) EXPECT_EQ(sample.token, best);
  }
  for (const SampleRule& rule : {SampleRule{5, 0.5, 300}, {5, 1, 10}, {5, 0.01}}) {
    const Vector allowed = reference::sampling_distribution(logits, rule);
    for (const Sample& sample : draw(logits, rule, 64)) EXPECT_GT(allowed.at(sample.token), 0);
  }
}

TEST_P(Sampling, ProcessedScoresAndCandidatesAreThoseOfTheTruncatedSoftmax) {
  constexpr int kVocab = 151936;
  std::vector<double> logits(kVocab);  // distinct floats of both signs, in no order
  for (int64_t i = 0; i < kVocab; ++i)
    logits[i * 7919 % kVocab] = static_cast<float>(9 - 1.2 * std::log(1 + i));
  for (SampleRule rule :
       {SampleRule{0.7F}, {1, 0.8F}, {0.7F, 0.99F}, {1, 0.01F}, {3, 0.05F}, {2, 1, 300}, {2, 0.6F, 5000}}) {
    SCOPED_TRACE(::testing::Message() << rule.temperature << " " << rule.top_p << " " << rule.top_k);
    const int plain = draw(logits, rule)[0].token;
    rule.report = {.tempered = true, .truncated = true, .with_candidates = true};
    const Sample sample = draw(logits, rule)[0];
    const Vector shares = reference::sampling_distribution(logits, rule);
    std::vector<bool> kept;
    for (const double share : shares) kept.push_back(share > 0);
    EXPECT_EQ(sample.token, plain);
    EXPECT_NEAR(sample.logprob, std::log(shares[sample.token]), 1e-5);
    EXPECT_TRUE(candidates(kVocab) == kept);
  }
}

TEST_P(Sampling, TheNucleusKeepsEveryTokenThatTiesWithItsLast) {
  const SampleReport report{.tempered = true, .truncated = true, .with_candidates = true};
  const Vector logits = {-0.0, -1, 1, 0, -INFINITY, 0};
  const Sample sample = draw(logits, {.temperature = 1, .top_p = 0.5, .report = report})[0];
  EXPECT_EQ(candidates(6), (std::vector{true, false, true, true, false, true}));
  EXPECT_NEAR(sample.logprob, logits[sample.token] - std::log(3 + std::exp(1)), 1e-5);
}

TEST_P(Sampling, ReportsLogitsThatAreNotFinite) {
  for (const double broken : {double{NAN}, double{INFINITY}}) {
    const Sample sample = draw({0, 5, broken, 1}, {1, 0.9, 2})[0];
    EXPECT_TRUE(std::isnan(sample.logprob));
    EXPECT_EQ(sample.token, 0);  // the next step embeds it
  }
}

EX_ON_EVERY_BACKEND(Sampling);

}  // namespace
}  // namespace expertly::testing
