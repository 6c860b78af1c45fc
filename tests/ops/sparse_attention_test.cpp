#include "ops/sparse_test.h"

namespace expertly::testing {
namespace {

TEST_P(Sparse, AttentionSeesTheListedKeysAlone) {
  for (const AttentionShape& shape :
       std::initializer_list<AttentionShape>{{128, 1, 576, 0, 512, 0, 200},
                                             {8, 1, 576, 0, 512, 0, 70},
                                             {40, 1, 512, 0, 512, 2, 17},
                                             {20, 1, 48, 0, 32, 0, 9},
                                             {24, 2, 256, 256, 256, 2, 20},
                                             {4, 2, 64, 64, 64, 4, 2},
                                             {64, 1, 512, 0, 512, 2, 30, 128},
                                             {8, 1, 512, 0, 512, 7, 0, 128},
                                             {4, 1, 128, 0, 128, 0, 0, 12},
                                             {64, 1, 576, 0, 512, 0, 200, 0, DType::u8},
                                             {5, 1, 512, 0, 512, 2, 17, 0, DType::u8},
                                             {24, 2, 256, 256, 256, 2, 20, 0, DType::u8}}) {
    check_attention(shape, mixed_step());
    check_attention(shape, {{290, 1}, {3, 1}});  // so few that a GPU splits their keys
  }
}

TEST_P(Sparse, AttentionSeesPooledFp8Entries) {
  for (const AttentionShape& shape :
       std::initializer_list<AttentionShape>{{64, 1, 512, 0, 512, 2, 30, 128, DType::u8},
                                             {40, 1, 512, 0, 512, 7, 0, 128, DType::u8},
                                             {4, 1, 128, 0, 128, 2, 9, 12, DType::u8}}) {
    check_attention(shape, mixed_step());
    check_attention(shape, {{290, 1}, {3, 1}});
  }
}

// Hopper merges up to 5 splits in a cluster, and more in a kernel. Shorter lists leave some splits empty.
TEST_P(Sparse, AnyNumberOfSplitsIsMerged) {
  for (const int budget : {130, 200, 256, 320, 512, 1300})
    check_attention({40, 1, 512, 0, 512, 0, budget}, {{1400, 1}, {200, 1}, {1, 1}});
  // So many tokens that a split has several tiles, with heads that leave the last splits none to merge. On
  // 132 SMs, the first three make clusters of 5, 4 and 3, and the last has too many for clusters.
  for (const int tokens : {19, 26, 32, 40})
    check_attention({17, 1, 576, 0, 512, 0, 640}, {{700, tokens, true}, {330, 1}, {70, 1}});
}

// On Hopper, attention then starts before the choice is made, but must not before its queries are.
TEST_P(Sparse, AttentionDirectlyAfterTheChoiceHasTheSameBits) {
  constexpr int kHeads = 64, kWidth = 512, kIndexWidth = 16;
  for (const auto& [length, budget] : {std::pair{4000, 512}, {1000, 512}, {7000, 32}, {7000, 800}}) {
    const std::vector<Span> spans = {{length, 1}, {130, 2, true}, {1, 1}};
    const Batch indexed = lay_out(spans);
    const size_t tokens = indexed.tokens, size = tokens * kHeads * kWidth;
    const auto drawn = [&](size_t count) { return upload(cast_to<bf16>(random(count))); };
    const BlockCache keys{indexed, drawn(pages_.size() * entries_in_page(4) * kIndexWidth), kIndexWidth, 2};
    const bf16 *x = drawn(size), *index_queries = drawn(tokens * kHeads * kIndexWidth);
    SparseAttentionOp op = prepare({kHeads, 1, kWidth, 0, kWidth, 2, budget, 128}, spans);
    const auto result = [&](bool together) {
      const HeadsOp queries{{Norm::rms},     indexed.tokens,        kHeads,
                            kWidth,          indexed.positions,     x,
                            kHeads * kWidth, unwritten<bf16>(size), kHeads * kWidth};
      const SelectOp choice{keys,
                            kHeads,
                            budget,
                            index_queries,
                            kHeads * kIndexWidth,
                            nullptr,
                            0,
                            unwritten<int>(tokens * budget)};
      op.attention.queries = queries.y;
      op.attention.y = unwritten<bf16>(size);
      op.selection.chosen = choice.chosen;
      const std::vector<Op> ops{queries, choice, op};
      if (together) {
        run_together(ops);
      } else {
        for (const Op& each : ops) run(each);
      }
      return read(op.attention.y, size);
    };
    EXPECT_EQ(result(true), result(false)) << "a budget of " << budget << " among " << length;
  }
}

TEST_P(Sparse, ATokensBitsDoNotDependOnItsStep) {
  for (const int heads : {8, 64}) {
    SparseAttentionOp op = prepare({heads, 1, 576, 0, 512, 0, 1100}, {{1200, 1}, {1500, 20}});
    op.attention.batch_invariant = true;
    const int64_t width = int64_t{heads} * 512;
    run(op);
    const Vector together = read(op.attention.y, 21 * width);
    for (const int token : {0, 20}) {
      SparseAttentionOp alone = op;
      alone.first_token = token;
      alone.tokens = 1;
      alone.attention.queries += int64_t{token} * heads * 576;
      alone.attention.y = unwritten<bf16>(width);
      run(alone);
      EXPECT_EQ(read(alone.attention.y, width), slice(together, token * width, width));
      EXPECT_LT(reference::relative_error(slice(together, token * width, 512), expected_row(op, token, 0)),
                0.01);
    }
  }
}

// With the tests of the entries and of the choice.
EX_ON_EVERY_BACKEND(Sparse);

}  // namespace
}  // namespace expertly::testing
