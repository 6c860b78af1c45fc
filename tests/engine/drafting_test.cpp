// The host's part in drafting: how many drafts to ask for, and the hints from a group's texts.
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "core/team.h"
#include "engine/draft_policy.h"
#include "engine/group_texts.h"
#include "ops/draft_jobs.h"

namespace expertly {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Roughly a 35B hybrid in FP8, on a GPU.
constexpr StepCosts kCosts{.dense_bytes = 2.5e9,
                           .expert_bytes = 32e9,
                           .expert_share = 1.0 / 32,
                           .state_bytes = 6e7,
                           .kv_bytes_per_token = 2e4,
                           .layers = 40,
                           .draft_bytes = 6e8,
                           .draft_layers = 2,
                           .layer_latency = 60e6,
                           .ridge_tokens = 35};

// The tokens in a unit of the cost model's time, over those without drafts.
double gain(DraftPolicy& policy, int sequences, double acceptance, const StepCosts& costs = kCosts) {
  const DecodeLoad load{sequences, int64_t{1024} * sequences, {sequences, 0}};
  std::mt19937 generator(1);
  std::bernoulli_distribution keeps(acceptance);
  double tokens = 0, time = 0;
  for (int step = 0; step < 4000; ++step) {
    const int drafts = policy.choose(load);
    for (int s = 0; s < sequences; ++s) {
      int kept = 0;
      while (kept < drafts && keeps(generator)) ++kept;
      policy.observe(false, drafts, kept);
      tokens += 1 + kept;
    }
    policy.end_step();
    time += costs.of(load, drafts);
  }
  return tokens / time * costs.of(load, 0) / sequences;
}

TEST(DraftPolicy, FollowsTheAcceptanceDownAndUpAgain) {
  for (const int sequences : {1, 16, 256}) {
    DraftPolicy policy(DraftPolicy::kMaxChosen, kCosts);
    EXPECT_GT(gain(policy, sequences, 0), 0.97) << sequences;
    EXPECT_GT(gain(policy, sequences, 0.9), 1.3) << sequences;
    EXPECT_GT(gain(policy, sequences, 0.3), 0.95) << sequences;
  }
}

TEST(DraftPolicy, AsksForNoneWhereArithmeticOrMasksLeaveNothingToGain) {
  const DraftPolicy policy(DraftPolicy::kMaxChosen, {.dense_bytes = 1e9, .ridge_tokens = 100});
  EXPECT_GT(policy.choose({4, 100, {4, 0}}), 3);
  EXPECT_EQ(policy.choose({1000, 100, {1000, 0}}), 0);
  EXPECT_EQ(policy.choose({4, 100, {0, 0}}), 0);
}

TEST(DraftPolicy, StillDraftsARepetitionAfterNewTextHasFailed) {
  DraftPolicy policy(DraftPolicy::kMaxChosen, kCosts);
  for (int step = 0; step < 10; ++step) policy.observe(false, 3, 0);
  EXPECT_EQ(policy.choose({1, 100, {1, 0}}), 0);
  EXPECT_GT(policy.choose({1, 100, {0, 1}}), 2);
}

Sequence joined(GroupTexts& groups, const std::vector<int>& prompt, const std::string& salt = "") {
  Sequence sequence{
      .tokens = prompt, .prompt_tokens = static_cast<int>(prompt.size()), .params = {.cache_salt = salt}};
  groups.join(sequence);
  return sequence;
}

std::vector<int> say(Sequence& sequence, const std::vector<int>& tokens) {
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  GroupTexts::extend(sequence);
  return GroupTexts::hint(sequence);
}

TEST(GroupTexts, AFinishedSampleHintsOnlyToThoseWithItsPromptAndSalt) {
  GroupTexts groups;
  Sequence sibling = joined(groups, {1, 2}), stranger = joined(groups, {1, 3}),
           salted = joined(groups, {1, 2}, "a");
  {
    Sequence finished = joined(groups, {1, 2});
    EXPECT_THAT(say(finished, {5, 6, 7, 8, 5, 6}), IsEmpty());
  }
  EXPECT_THAT(say(sibling, {9, 6, 7}), ElementsAre(5, 6, 7, 8, 5, 6));
  EXPECT_THAT(say(stranger, {9, 6, 7}), IsEmpty());
  EXPECT_THAT(say(salted, {9, 6, 7}), IsEmpty());
}

TEST(GroupTexts, NotesARepetitionOfThePromptOrOfAnySample) {
  GroupTexts groups;
  Sequence first = joined(groups, {1, 2, 3, 4, 5}), second = joined(groups, {1, 2, 3, 4, 5});
  const auto repeats = [](Sequence& sequence, const std::vector<int>& tokens) {
    say(sequence, tokens);
    return sequence.repeats;
  };
  EXPECT_FALSE(repeats(first, {9, 2, 3, 4}));
  EXPECT_TRUE(repeats(first, {5}));
  EXPECT_FALSE(repeats(first, {6, 7, 8}));
  EXPECT_TRUE(repeats(second, {0, 5, 6, 7, 8}));
}

TEST(GroupTexts, TakesNoMoreThanItsCapacityUntilAGroupEnds) {
  GroupTexts groups(6);
  for (int prompt = 0; prompt < 3; ++prompt) {
    Sequence first = joined(groups, {prompt}), second = joined(groups, {prompt});
    say(first, {1, 2, 3, 4, 5, 6, 7, 8, 9});
    EXPECT_THAT(say(second, {2, 3}), ElementsAre(1, 2, 3, 4, 5, 6));
  }
}

// The three drafts after a text of one page, whose last token has just been sampled.
std::vector<int> look_up(std::vector<int> text, const std::vector<int>& hint) {
  const int last = static_cast<int>(text.size()) - 1;
  std::vector<int> words{0}, ids(4, text.back()), slots(4);
  words.insert(words.end(), hint.begin(), hint.end());
  std::iota(slots.begin(), slots.end(), last);
  text.resize(kPageTokens);
  const StepSequence own{
      .begin = last, .limit = last + 4, .tokens = 4, .hint = 1, .hint_tokens = static_cast<int>(hint.size())};
  const int page_start = 0;
  LookUpDrafts{{1, 3, &own, ids.data(), slots.data(), text.data()}, &page_start, words.data()}(SoloTeam{}, 0);
  EXPECT_TRUE(std::equal(ids.begin(), ids.end(), text.begin() + last));
  return {ids.begin() + 1, ids.end()};
}

TEST(LookUpDrafts, TakesTheLongestMatchInTheTextOrTheHint) {
  EXPECT_THAT(look_up({1, 2, 3, 4, 5, 9, 2, 7, 1, 2}, {}), ElementsAre(3, 4, 5));
  EXPECT_THAT(look_up({1, 2, 1}, {}), ElementsAre(2, 1, 2));
  EXPECT_THAT(look_up({1, 2, 3, 4, 7, 1, 2}, {7, 1, 2, 8, 9, 6}), ElementsAre(8, 9, 6));
  EXPECT_THAT(look_up({1, 2, 3, 4, 7, 1, 2}, {5, 1, 2, 8, 9, 6}), ElementsAre(3, 4, 7));
  EXPECT_THAT(look_up({1, 2, 3, 4, 7, 1, 2}, {7, 1, 2, 8}), ElementsAre(3, 4, 7));
}

}  // namespace
}  // namespace expertly
