// The narrow GEMM against the streaming tiles.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/hopper/narrow/plan.h"
#include "backends/hopper/skinny/plan.h"
#include "backends/same_bits_test.h"

namespace expertly::testing {
namespace {

namespace narrow = hopper::narrow;

constexpr Format kFormats[] = {Format::bf16,  Format::fp8,       Format::fp8_channel, Format::nvfp4,
                               Format::mxfp4, Format::mxfp4_fp8, Format::int4};

class Narrow : public SameBitsTest {
 protected:
  Narrow() { uses_graphs_ = true; }

  bool is_under_test(const MoeOp& op) const override {
    Carver scratch;
    return narrow::suits(op.experts) && !hopper::skinny::LayerPlan::of(scratch, op);
  }
};

TEST_P(Narrow, MultipliesDenseMatrices) {
  struct Shape {
    int parts, rows, cols;
    DType dtype;
    int most_tokens;
  };
  constexpr Shape kShapes[] = {{1, 36000, 32, DType::bf16, 64},   // several rounds of tiles
                               {2, 2200, 288, DType::bf16, 64},   // gates, and a ragged last stage
                               {1, 262, 6144, DType::bf16, 500},  // many laps of the ring; unaligned outputs
                               {1, 520, 512, DType::f32, 700}};
  for (const Format format : kFormats) {
    for (const auto& [parts, rows, cols, dtype, most_tokens] : kShapes) {
      const Weights weights = random_weights({format, 1, parts, rows, cols}, parts > 1).weights;
      for (const int tokens : {17, 33, most_tokens}) {
        SCOPED_TRACE(fmt::format("{}, {} x {}, {} tokens", name_of(format), rows, cols, tokens));
        LinearOp op = product(weights, tokens, random_rows(tokens, cols), nullptr,
                              parts > 1 ? Activation::swiglu() : Activation{});
        op.y_dtype = dtype;
        EXPECT_TRUE(narrow::suits(op));
        check_product(op, size_t{1} * tokens * rows);
      }
    }
  }
}

// Three units are one transposed tile. With an activation they are two, of which the second leaves a
// warpgroup idle.
TEST_P(Narrow, GivesAnSmThreeUnitsOfManyFp8Tokens) {
  constexpr int kRows = 5112, kCols = 1168, kTokens = 250;
  for (const auto& [with_bias, activation] :
       {std::pair{false, Activation{}}, {true, Activation{}}, {false, Activation::relu2()}}) {
    LinearOp op = product(random_weights({Format::fp8, 1, 1, kRows, kCols}, with_bias).weights, kTokens,
                          random_rows(kTokens, kCols), nullptr, activation);
    EXPECT_TRUE(narrow::suits(op));
    check_product(op, size_t{kTokens} * kRows);
  }
}

// With 150 heads, there are more thread blocks than SMs.
TEST_P(Narrow, MultipliesChosenRowsByHeads) {
  constexpr int kRows = 136, kCols = 128, kTokens = 40;
  for (const int heads : {5, 150}) {
    std::vector<int> order(kTokens);
    for (int& row : order) row = random_int(0, kTokens - 1);
    LinearOp op{.weights = random_weights({Format::bf16, heads, 1, kRows, kCols}).weights,
                .tokens = kTokens,
                .x = random_rows(kTokens, heads * kCols),
                .x_stride = heads * kCols,
                .y_stride = heads * kRows,
                .x_rows = upload(order),
                .x_step = kCols,
                .y_step = kRows};
    EXPECT_TRUE(narrow::suits(op));
    check_product(op, size_t{kTokens} * heads * kRows);
  }
}

// MXFP4 expands another way where a scale is 2 or more. Here that is so in the rows of only one warp of four.
TEST_P(Narrow, ExpandsLargeScalesBesideSmallOnes) {
  constexpr int kRows = 128, kCols = 1024, kTokens = 40;
  Vector values = random(size_t{kRows} * kCols);
  for (int i = 0; i < 200; ++i) values[19 * kCols + 300 + i] *= 64;
  const LinearOp op = product(encode({Format::mxfp4, 1, 1, kRows, kCols}, values).weights, kTokens,
                              random_rows(kTokens, kCols), nullptr);
  EXPECT_TRUE(narrow::suits(op));
  check_product(op, size_t{kTokens} * kRows);
}

// Four-bit layers of 37 and 60 tokens mix deep and shallow stages, as GuessesFirstTasks's do.
TEST_P(Narrow, RunsALayerInEveryFormat) {
  for (const Format format : kFormats) {
    const Activation activation =
        format == Format::fp8_channel ? Activation::relu2() : Activation::situ(4, 25);
    const MlpOp routed = random_mlp(format, 40, 128, 192, activation);
    const MlpOp alike = random_mlp(format, 1, 128, 640, activation);
    const MlpOp unlike = random_mlp(Format::int4, 1, 128, 64, activation);
    for (const auto& [tokens, top_k] : {std::pair{12, 30}, {37, 12}, {60, 6}, {70, 1}, {130, 6}}) {
      SCOPED_TRACE(fmt::format("{}, {} tokens, top {}", name_of(format), tokens, top_k));
      const RouteOp route = random_router({top_k}, 40, 128);
      check_layer(tokens, route, routed);
      check_layer(tokens, route, routed, top_k % 2 == 0 ? alike : unlike);
    }
  }
}

// With the fewest pairs, only the shared expert's tasks are guessed, and with 140, half of the guesses are
// wrong. 1,200 take two passes of the search for rows. SwiGLU has variants of its own.
TEST_P(Narrow, GuessesFirstTasks) {
  constexpr int kExperts = 200, kHidden = 1088;
  for (const Format format : {Format::bf16, Format::fp8, Format::nvfp4, Format::mxfp4_fp8}) {
    const MlpOp routed = random_mlp(format, kExperts, kHidden, 32, Activation::swiglu());
    const MlpOp shared = random_mlp(format, 1, kHidden, 320, Activation::swiglu());
    for (const auto& [tokens, top_k] : {std::pair{65, 1}, {70, 2}, {200, 6}}) {
      SCOPED_TRACE(fmt::format("{}, {} tokens, top {}", name_of(format), tokens, top_k));
      const RouteOp route = random_router({top_k}, kExperts, kHidden);
      check_layer(tokens, route, routed);
      check_layer(tokens, route, routed, shared);
    }
  }
}

TEST_P(Narrow, TakesTheMostPairs) {
  constexpr int kExperts = 400, kTopK = 16;
  check_layer(narrow::kMaxPairs / kTopK, random_router({kTopK}, kExperts, 288),
              random_mlp(Format::fp8, kExperts, 288, 32, Activation::swiglu()));
}

// The ids crowd on a few experts, which then have several token tiles, or spread over so many that a thread
// block has several. Some are out of range, as other ranks' experts are, and in the last case all are.
TEST_P(Narrow, RunsLayersWithAnyIds) {
  constexpr int kTokens = 100, kTopK = 8;
  struct Layer {
    Format format;
    int experts, hidden, inner;
    bool weight_on_input;
  };
  constexpr Layer kLayers[] = {{Format::nvfp4, 40, 1344, 64, false},
                               {Format::mxfp4, 900, 64, 32, true},
                               {Format::fp8, 40, 640, 144, true},
                               {Format::bf16, Routing::kMaxExperts, 72, 40, false}};
  for (const auto& [format, experts, hidden, inner, weight_on_input] : kLayers) {
    const MlpOp routed = random_mlp(format, experts, hidden, inner, Activation::swiglu());
    for (const auto& [least, most] : {std::pair{-1, experts}, {2, 5}, {7, 7}, {experts, experts + 9}}) {
      SCOPED_TRACE(fmt::format("{}, ids from {} to {}", name_of(format), least, most));
      std::vector<int> ids(size_t{kTokens} * kTopK);
      for (int& id : ids) id = random_int(least, most);
      const ExpertsOp op{routed.up,
                         routed.down,
                         routed.activation,
                         kTopK,
                         weight_on_input,
                         kTokens,
                         random_rows(kTokens, hidden),
                         upload(ids),
                         random_floats(ids.size())};
      check_experts(op);
    }
  }
}

// One block must take every task after those that it needs. Of very many, most start when the work is done,
// so others must take over their guesses. The wide shared expert has more tasks than a card has SMs.
TEST_P(Narrow, FinishesOnAnyNumberOfBlocks) {
  constexpr int kTokens = 70, kTopK = 3, kExperts = 170, kHidden = 544;
  const RouteOp route = random_router({kTopK}, kExperts, kHidden);
  for (const Format format : {Format::nvfp4, Format::fp8}) {
    const MlpOp routed = random_mlp(format, kExperts, kHidden, 128, Activation::swiglu());
    const MlpOp shared = random_mlp(format, 1, kHidden, 8960, Activation::swiglu());
    for (const int blocks : {1, 3, 1000}) {
      SCOPED_TRACE(fmt::format("{}, {} blocks", name_of(format), blocks));
      gpu::Kernels kernels = gpu::Kernels::of_hopper();
      kernels.narrow_blocks = blocks;
      const gpu::GpuBackend fixed(kernels);
      stand_in_ = &fixed;
      check_layer(kTokens, route, routed);
      check_layer(kTokens, route, routed, shared);
      stand_in_ = nullptr;
    }
  }
}

TEST_P(Narrow, ChoosesAsTheRouterDoes) { check_choices(65); }

INSTANTIATE_TEST_SUITE_P(, Narrow, ::testing::Values("hopper"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
