#include "ops/sparse_test.h"

namespace expertly::testing {
namespace {

TEST_P(Sparse, TheBestBlocksAreChosenAndTiesGoToTheEarlier) {
  check_selection(mixed_step(), 64, 128, 0, 33, true);
  check_selection(mixed_step(), 32, 128, 2, 8, true);
  check_selection(mixed_step(), 4, 128, 2, 1, false);
  check_selection(mixed_step(), 4, 256, 4, 5, false);
  check_selection(mixed_step(), 11, 40, 0, 150, true);
  check_selection(mixed_step(), 1, 8, 0, 20, true);  // nearly every score ties
  check_selection(mixed_step(), 2, 16, 0, 300, true);
}

TEST_P(Sparse, LongSequencesAreChosenFromInRounds) {
  check_selection({{40'000, 1}, {2049, 1}, {2048, 1}, {9000, 7}}, 3, 16, 0, 2048, true, 200'000);
}

// On Hopper, several thread blocks share each of these tokens' scores, unless there are many tokens. A GPU
// thins them by tiles if the budget is under a 32nd of them.
TEST_P(Sparse, ALongDecodingSequenceIsChosenFromExactly) {
  for (const int others : {1, 70}) {
    const std::vector<Span> spans = {{33'333, 1}, {7001, 3, true}, {515, 1}, {90, others, true}};
    check_selection(spans, kGradedHeads, 16, 0, 512, true);
    check_selection(spans, kGradedHeads, 16, 0, 7000, true);
    check_selection(spans, 1, 8, 0, 3000, true);  // the ties that are chosen span several thread blocks
    check_selection(spans, 1, 8, 0, 200, true);   // and tiles tie too
    check_selection(spans, kGradedHeads, 16, 0, 4000, true);  // so many that a sample may mislead
    check_selection(spans, 40, 24, 2, 30, true);
    check_selection(spans, 2, 136, 4, 1, false);
  }
}

// The best tiles then have more good scores than a GPU's shortlist has room for.
TEST_P(Sparse, NeighboursThatScoreAlikeAreChosenFromExactly) {
  key_repeats_ = 21;
  for (const int others : {1, 70}) {
    for (const int budget : {300, 1000, 2048})
      check_selection({{70'001, 1}, {20'001, 2, true}, {90, others, true}}, kGradedHeads, 16, 0, budget,
                      true);
  }
}

// Keys differ so little that the scores' roundings decide the choice.
TEST_P(Sparse, APromptAndDecodingChooseAlike) {
  constexpr int kHeads = 64, kWidth = 128, kBudget = 300, kTokens = 3;
  const Vector common = random(kWidth);
  const Blocks keys = fill({{7000, kTokens}}, kWidth, 0, [&](int count) {
    Vector key = common;
    for (double& value : std::span(key).first(count / 2)) value = random_int(-9, 9) * 0x1p-22;
    return key;
  });
  SelectOp op{keys.cache,
              kHeads,
              kBudget,
              upload(cast_to<bf16>(random(size_t{kTokens} * kHeads * kWidth))),
              int64_t{kHeads} * kWidth,
              upload(cast_to<bf16>(random(size_t{kTokens} * kHeads))),
              kHeads};
  const auto choice = [&] {
    op.chosen = unwritten<int>(size_t{kTokens} * kBudget);
    run(op);
    return download(op.chosen, size_t{kTokens} * kBudget);
  };
  const std::vector<int> as_prompt = choice();
  op.keys.batch = lay_out({{7000, kTokens, true}});
  op.keys.batch.pages = keys.cache.batch.pages;
  EXPECT_EQ(choice(), as_prompt);
}

}  // namespace
}  // namespace expertly::testing
