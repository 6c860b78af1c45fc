// The dense kernel and the skinny GEMM against the streaming tiles, which the reference judges elsewhere.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/hopper/dense/plan.h"
#include "backends/hopper/skinny/plan.h"
#include "backends/same_bits_test.h"
#include "core/cuda_api.h"

namespace expertly::testing {
namespace {

namespace dense = hopper::dense;
namespace skinny = hopper::skinny;

constexpr Format kFormats[] = {Format::bf16,  Format::fp8,   Format::fp8_channel,
                               Format::nvfp4, Format::mxfp4, Format::int4};

class Skinny : public SameBitsTest {
  bool is_under_test(const MoeOp& op) const override {
    Carver scratch;
    return skinny::LayerPlan::of(scratch, op).has_value();
  }
};

TEST_P(Skinny, NormalisesAndMultiplies) {
  // Two tiles on an SM; several rounds of tiles; a ragged last strip; more columns than the ring or the norm
  // holds. With 13 tokens or more, the first goes to the narrow GEMM unless it is FP8.
  constexpr std::pair<int, int> kShapes[] = {{9000, 128}, {30000, 64}, {202, 2944}, {24, 8192}};
  for (const Format format : kFormats) {
    for (const auto& [rows, cols] : kShapes) {
      const Weights weights = random_weights({format, 1, 1, rows, cols}, rows == 202).weights;
      for (const int tokens : {1, 2, 3, 8, 13, 16}) {
        SCOPED_TRACE(fmt::format("{}, {} x {}, {} tokens", name_of(format), rows, cols, tokens));
        const NormOp blank = random_norm(tokens, cols);
        expect_the_same_bits([&](const Backend& used) {
          const NormOp norm = with_outputs(blank);
          auto* y = unwritten<float>(size_t{1} * tokens * rows);
          const LinearOp op{weights, tokens, norm.y, cols, y, rows, DType::f32};
          EXPECT_TRUE(skinny::plan_products(op));
          EXPECT_TRUE(dense::plan_products(op) || tokens > dense::kMaxTokens || cols < kScaleBlock);
          run_together({norm, op}, &used);
          Vector all = results_of(norm);
          append(all, read(y, size_t{1} * tokens * rows));
          return all;
        });
      }
    }
  }
}

// Rings that hold all of a block's weights, and those that go round many times; several rounds of strips;
// gates.
TEST_P(Skinny, MultipliesWideMatrices) {
  constexpr Weights kShapes[] = {{Format::fp8, 1, 1, 4304, 2048},         {Format::fp8, 1, 2, 2048, 2304},
                                 {Format::fp8_channel, 1, 1, 264, 16384}, {Format::bf16, 1, 1, 9000, 1152},
                                 {Format::bf16, 1, 2, 264, 4096},         {Format::nvfp4, 1, 2, 14000, 320},
                                 {Format::mxfp4, 1, 1, 264, 16384}};
  for (const Weights& shape : kShapes) {
    const bool gated = shape.parts > 1;
    const Weights weights = random_weights(shape, gated).weights;
    const int rows = shape.rows, cols = shape.cols;
    for (const int tokens : {1, 2, 5, 8, 40}) {
      SCOPED_TRACE(fmt::format("{}, {} x {}, {} tokens", name_of(shape.format), rows, cols, tokens));
      const bf16* x = random_rows(tokens, cols);
      expect_the_same_bits([&](const Backend& used) {
        bf16* y = unwritten<bf16>(size_t{1} * tokens * rows);
        const LinearOp op = product(weights, tokens, x, y, gated ? Activation::swiglu() : Activation{});
        EXPECT_TRUE(dense::plan_products(op) || tokens > 2);
        run_together({op}, &used);
        return read(y, size_t{1} * tokens * rows);
      });
    }
  }
}

// A stage that is released too soon shows only now and then, most of all when its refill comes from L2.
TEST_P(Skinny, RefillsFourBitStages) {
  constexpr size_t kLaunches = 16;
  constexpr Weights kShapes[] = {{Format::nvfp4, 1, 2, 10944, 2048},  // DeepSeek-V2-Lite's dense MLP
                                 {Format::nvfp4, 1, 1, 12288, 2560},
                                 {Format::mxfp4, 1, 1, 12288, 2560},
                                 {Format::int4, 1, 1, 12288, 2560}};
  for (const Weights& shape : kShapes) {
    const Weights weights = random_weights(shape).weights;
    const Activation activation = shape.parts > 1 ? Activation::swiglu() : Activation{};
    for (const int tokens : {1, 8}) {
      SCOPED_TRACE(
          fmt::format("{}, {} x {}, {} tokens", name_of(shape.format), shape.rows, shape.cols, tokens));
      const bf16* x = random_rows(tokens, shape.cols);
      const dense::Problem problem =
          dense::plan_products(product(weights, tokens, x, nullptr, activation)).value().problems[0];
      EXPECT_FALSE(problem.expands() || problem.shares[0].is_resident);
      expect_the_same_bits([&](const Backend& used) {
        const size_t size = size_t{1} * tokens * shape.rows;
        bf16* y = unwritten<bf16>(kLaunches * size);
        for (size_t i = 0; i < kLaunches; ++i)
          run_together({product(weights, tokens, x, y + i * size, activation)}, &used);
        return read(y, kLaunches * size);
      });
    }
  }
}

// MLA's keys and values; a head for each block; and heads that do not divide the SMs.
TEST_P(Skinny, MultipliesByHeads) {
  for (const auto& [heads, rows, cols] :
       {std::tuple{16, 512, 128}, {32, 128, 512}, {128, 32, 64}, {5, 48, 192}}) {
    const Weights weights = random_weights({Format::bf16, heads, 1, rows, cols}, heads == 5).weights;
    const int x_step = cols + 64, y_step = rows + 8;
    for (const int tokens : {1, 3, 8, 13}) {
      SCOPED_TRACE(fmt::format("{} heads of {} x {}, {} tokens", heads, rows, cols, tokens));
      const bf16* x = random_rows(tokens, heads * x_step);
      expect_the_same_bits([&](const Backend& used) {
        const Vector blank(size_t{1} * tokens * heads * y_step);
        bf16* y = upload(cast_to<bf16>(blank));
        const LinearOp op{.weights = weights,
                          .tokens = tokens,
                          .x = x,
                          .x_stride = int64_t{heads} * x_step,
                          .y = y,
                          .y_stride = int64_t{heads} * y_step,
                          .x_step = x_step,
                          .y_step = y_step};
        EXPECT_TRUE(dense::plan_products(op) || tokens > dense::kMaxTokens || heads > multiprocessor_count());
        run_together({op}, &used);
        return read(y, blank.size());
      });
    }
  }
}

TEST_P(Skinny, RunsTwoProductsInOneLaunch) {
  constexpr int kCols = 1152;
  constexpr int kRows = 2200;
  for (const Format first_format : {Format::fp8, Format::bf16, Format::nvfp4}) {
    const Weights wide = random_weights({first_format, 1, 1, kRows, kCols}).weights;
    for (const auto& [format, rows] :
         {std::pair{Format::bf16, 40}, {Format::fp8, 288}, {Format::int4, 1000}}) {
      const Weights narrow = random_weights({format, 1, 1, rows, kCols}).weights;
      for (const int tokens : {1, 3, 11}) {
        const NormOp blank = random_norm(tokens, kCols);
        // If the first product has an x of its own, the norm stays apart.
        for (const bf16* own_x : {static_cast<const bf16*>(nullptr), random_rows(tokens, kCols)}) {
          SCOPED_TRACE(fmt::format("{} and {}, {} tokens, {} x", name_of(first_format), name_of(format),
                                   tokens, own_x ? "another" : "one"));
          expect_the_same_bits([&](const Backend& used) {
            NormOp norm = with_outputs(blank);
            if (&used != &backend()) norm.spare = nullptr;
            const int width = kRows + narrow.rows;
            bf16* y = unwritten<bf16>(size_t{1} * tokens * width);
            const LinearOp first{wide, tokens, own_x ? own_x : norm.y, kCols, y, width};
            const LinearOp second{narrow, tokens, norm.y, kCols, y + kRows, width};
            const LinearOp dependent{narrow, tokens, y + 8, width, y + kRows, width};
            EXPECT_TRUE(skinny::plan_products(first, &second));
            EXPECT_TRUE(dense::plan_products(first, &second) || tokens > dense::kMaxTokens);
            EXPECT_FALSE(dense::plan_products(first, &dependent));
            EXPECT_FALSE(skinny::plan_products(first, &dependent));
            run_together({norm, first, second}, &used);
            Vector all = results_of(norm);
            append(all, read(y, size_t{1} * tokens * width));
            return all;
          });
        }
      }
    }
  }
}

TEST_P(Skinny, RunsALayerInEveryFormat) {
  for (const Format format : kFormats) {
    const Activation activation =
        format == Format::fp8_channel ? Activation::relu2() : Activation::situ(4, 25);
    const MlpOp routed = random_mlp(format, 40, 256, 384, activation);
    const MlpOp alike = random_mlp(format, 1, 256, 640, activation);
    const MlpOp unlike = random_mlp(Format::bf16, 1, 256, 64, activation);
    for (const auto& [tokens, top_k] : {std::pair{1, 3},
                                        {1, 8},
                                        {1, 22},
                                        {2, 8},
                                        {12, 5},
                                        {5, Routing::kMaxTopK},
                                        {14, 10},
                                        {27, 1},
                                        {64, 5}}) {
      if (is_four_bit(format) && tokens * top_k > 60) continue;
      SCOPED_TRACE(fmt::format("{}, {} tokens, top {}", name_of(format), tokens, top_k));
      const RouteOp route = random_router({top_k}, 40, 256);
      check_layer(tokens, route, routed);
      check_layer(tokens, route, routed, top_k % 2 == 0 ? alike : unlike);
    }
  }
}

// The ids repeat, even within a token, so some experts have several slots and some blocks several segments.
// Others are out of range, as other ranks' experts are.
TEST_P(Skinny, RunsWideLayersWithAnyIds) {
  struct Layer {
    Format format;
    int hidden, inner, top_k;
    Activation activation;
  };
  const Layer layers[] = {{Format::bf16, 2048, 512, 10, Activation::swiglu()},         // Qwen3-Next
                          {Format::fp8, 2304, 1024, 8, Activation::swiglu()},          // Kimi-Linear
                          {Format::fp8_channel, 1024, 2688, 22, Activation::relu2()},  // Nemotron Super
                          {Format::mxfp4, 3072, 96, 16, Activation::situ(4, 25)},      // a wide down
                          {Format::mxfp4, 128, 3072, 16, Activation::situ(4, 25)},     // a wide up
                          {Format::bf16, 2880, 72, 4, Activation::gpt_oss(7)},         // ragged blocks
                          {Format::fp8, 4352, 128, 6, Activation::swiglu()}};  // two blocks sum a token
  constexpr int kExperts = 3;
  for (const Layer& layer : layers) {
    const MlpOp routed = random_mlp(layer.format, kExperts, layer.hidden, layer.inner, layer.activation);
    for (int tokens = 1; tokens == 1 || (!is_four_bit(layer.format) && tokens * layer.top_k <= 8 * kExperts);
         ++tokens) {
      SCOPED_TRACE(
          fmt::format("{}, {} x {}, {} tokens", name_of(layer.format), layer.hidden, layer.inner, tokens));
      std::vector<int> ids(size_t{1} * tokens * layer.top_k);
      for (int& id : ids) id = random_int(-1, kExperts);
      ExpertsOp op{routed.up,
                   routed.down,
                   routed.activation,
                   layer.top_k,
                   false,
                   tokens,
                   random_rows(tokens, layer.hidden),
                   upload(ids),
                   random_floats(ids.size())};
      op.shared = random_rows(tokens, layer.hidden);
      op.shared_gate = random_floats(tokens);
      expect_the_same_bits([&](const Backend& used) {
        op.y = unwritten<bf16>(size_t{1} * tokens * layer.hidden);
        Carver scratch;
        EXPECT_TRUE(skinny::LayerPlan::of(scratch, {.experts = op}));
        run_together({op}, &used);
        return read(op.y, size_t{1} * tokens * layer.hidden);
      });
    }
  }
}

TEST_P(Skinny, ChoosesAsTheRouterDoes) {
  check_choices(1);
  check_choices(15);
}

INSTANTIATE_TEST_SUITE_P(, Skinny, ::testing::Values("hopper"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
