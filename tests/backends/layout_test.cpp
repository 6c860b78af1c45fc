// How the kernels for a few tokens divide their work, on GPUs of any size. Laying out takes no GPU.
#include <gtest/gtest.h>

#if EX_HAS_CUDA
#include <random>

#include "backends/hopper/dense/layout.h"
#include "backends/hopper/dense/plan.h"
#include "backends/hopper/gemv/layout.h"

namespace expertly::hopper {
namespace {

constexpr Format kFormats[] = {Format::bf16, Format::fp8, Format::nvfp4, Format::mxfp4, Format::int4};

gpu::Gemm product(Format format, int parts, int rows, int cols, int tokens) {
  gpu::Gemm gemm{};
  gemm.weights = {format, 1, parts, rows, cols};
  gemm.tokens = tokens;
  gemm.x.stride = cols;
  gemm.y.stride = rows;
  return gemm;
}

class Layout : public ::testing::TestWithParam<int> {
 protected:
  static int blocks() { return GetParam(); }
  int draw(int most) { return std::uniform_int_distribution(1, most)(random_); }

  // Small enough that many fit, and large enough that many do not.
  gpu::Gemm random_product(int most_parts, int tokens) {
    const Format format = kFormats[draw(std::size(kFormats)) - 1];
    const int parts = draw(most_parts), rows = 8 * draw(24 * blocks() / tokens + 1);
    return product(format, parts, rows, 128 * draw(48), tokens);
  }

 private:
  std::mt19937 random_{1};
};

TEST_P(Layout, DenseGivesEveryStripAndTokenToABlock) {
  int taken = 0;
  for (int trial = 0; trial < 500; ++trial) {
    dense::Params params{.problems = {{.gemm = random_product(2, draw(12))}}};
    if (trial % 2) params.problems[1].gemm = random_product(1, params.problems[0].gemm.tokens);
    if (!dense::lay_out(params, blocks())) continue;
    ++taken;
    int next_block = 0;
    for (const dense::Problem& problem : params.problems) {
      if (problem.gemm.tokens == 0) continue;
      const Weights& weights = problem.gemm.weights;
      const int row_blocks = problem.row_blocks.size();
      EXPECT_EQ(problem.first_block, next_block);
      next_block += problem.blocks;
      EXPECT_EQ(problem.long_shares * problem.shares[0].strips +
                    (row_blocks - problem.long_shares) * problem.shares[1].strips,
                ceil_div(weights.rows * weights.parts, 16));
      EXPECT_EQ(problem.blocks / row_blocks, ceil_div(problem.gemm.tokens, problem.block_tokens));
      EXPECT_LE(problem.block_tokens, dense::kMaxTokens);
      for (const dense::Share& share : problem.shares)
        EXPECT_LE(share.stages.size() * share.stage_bytes, problem.tokens.pieces_at);
    }
    EXPECT_LE(next_block, blocks());
  }
  EXPECT_GT(taken, 50);
}

TEST_P(Layout, GemvGivesEveryRunToAWarp) {
  int taken = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const bool down = trial % 2;
    gemv::Params params{.kind = down ? gemv::Params::Kind::down : gemv::Params::Kind::up};
    gemv::Problem& problem = params.problems[0];
    problem.gemm = random_product(down ? 1 : 2, draw(gemv::kMaxChoices));
    problem.gemm.x.repeated = !down;
    if (!gemv::lay_out(params, blocks())) continue;
    ++taken;
    const int choices = problem.gemm.tokens;
    EXPECT_GE(8 * problem.runs * params.blocks, problem.gemm.weights.rows * choices);
    EXPECT_GE(2 * problem.warps, problem.runs * problem.gemm.weights.parts);
    EXPECT_LE(problem.first_warp + problem.warps, gemv::kWarps);
    EXPECT_TRUE(!down || problem.runs % choices == 0);
    EXPECT_LE(problem.ring + problem.stages * problem.stage_bytes, problem.tokens.pieces_at);
    EXPECT_LE(problem.tokens.pieces_at + problem.tokens.pieces_bytes(), kFollowingBytes);
  }
  EXPECT_GT(taken, 50);
}

INSTANTIATE_TEST_SUITE_P(Sms, Layout, ::testing::Values(1, 2, 16, 78, 132));

// Without the fusion the results are the same, so no test of them would notice its loss.
TEST(DensePlan, TakesInTheNormBeforeTwoProducts) {
  constexpr int kHidden = 2048;
  std::vector<bf16> x(kHidden), normed(kHidden), gates(256), inner(512);
  const NormOp norm{.tokens = 1, .width = kHidden, .x = x.data(), .y = normed.data(), .y_stride = kHidden};
  dense::Params params{.problems = {{.gemm = product(Format::fp8, 2, 512, kHidden, 1)},
                                    {.gemm = product(Format::bf16, 1, 256, kHidden, 1)}}};
  for (dense::Problem& problem : params.problems) problem.gemm.x.data = normed.data();
  params.problems[0].gemm.y.data = inner.data();
  params.problems[1].gemm.y.data = gates.data();
  ASSERT_TRUE(dense::lay_out(params, 132));
  EXPECT_TRUE(dense::take_in(params, norm));

  params.problems[0].gemm.y.data = x.data();
  EXPECT_FALSE(dense::take_in(params, norm)) << "other blocks may still read the norm's input";
}

}  // namespace
}  // namespace expertly::hopper
#endif
