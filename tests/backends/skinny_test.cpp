// The dense kernel and the skinny GEMM against the streaming tiles, which the reference judges elsewhere.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/gpu/backend.h"
#include "backends/hopper/dense/plan.h"
#include "backends/hopper/skinny/plan.h"
#include "core/cuda_api.h"

namespace expertly::testing {
namespace {

namespace dense = hopper::dense;
namespace skinny = hopper::skinny;

constexpr Format kFormats[] = {Format::bf16,  Format::fp8,   Format::fp8_channel,
                               Format::nvfp4, Format::mxfp4, Format::int4};

class Skinny : public BackendTest {
 protected:
  // `run_on` runs some operations on a backend, with fresh outputs, and reads them.
  template <class Run>
  void expect_the_same_bits(const Run& run_on) {
    const gpu::GpuBackend tiled(gpu::Kernels::of_hopper(hopper::Form::streaming));
    const Vector own = run_on(backend()), expected = run_on(tiled);
    EXPECT_TRUE(own == expected) << "they differ by " << reference::relative_error(own, expected);
  }

  const float* random_floats(size_t count) { return upload(cast_to<float>(random(count))); }
  const bf16* random_rows(size_t tokens, int width) { return upload(cast_to<bf16>(random(tokens * width))); }

  NormOp random_norm(int tokens, int width) {
    return {.weight = random_floats(width),
            .eps = 1e-6F,
            .tokens = tokens,
            .width = width,
            .x = random_rows(tokens, width),
            .x_stride = width,
            .y_stride = width,
            .x_scale = 0.7F,
            .earlier_residual = random_floats(size_t{1} * tokens * width)};
  }

  NormOp with_outputs(NormOp norm) {
    norm.y = unwritten<bf16>(size_t{1} * norm.tokens * norm.width);
    norm.residual = unwritten<float>(size_t{1} * norm.tokens * norm.width);
    norm.spare = allocate(norm.spare_bytes());
    return norm;
  }

  Vector results_of(const NormOp& norm) {
    Vector all = read(norm.y, size_t{1} * norm.tokens * norm.width);
    append(all, read(norm.residual, all.size()));
    return all;
  }

  MlpOp random_mlp(Format format, int experts, int hidden, int inner, const Activation& activation) {
    return {random_weights({format, experts, activation.gated() ? 2 : 1, inner, hidden}, true).weights,
            random_weights({format, experts, 1, hidden, inner}, true).weights, activation};
  }

  RouteOp random_router(const Routing& rule, int experts, int hidden) {
    return {rule, experts, random_weights({Format::bf16_pair, 1, 1, experts + 1, hidden}).weights};
  }

  // A layer between two norms, and the next layer's first product, as a decoder has them.
  void check_layer(int tokens, RouteOp route, const MlpOp& routed, std::optional<MlpOp> shared = {}) {
    const int hidden = routed.up.cols;
    const int top_k = route.rule.top_k;
    const size_t pairs = size_t{1} * tokens * top_k, size = size_t{1} * tokens * hidden;
    const NormOp norm = random_norm(tokens, hidden);
    const Weights next = random_weights({Format::fp8, 1, 1, 16, hidden}).weights;
    expect_the_same_bits([&](const Backend& used) {
      const NormOp before = with_outputs(norm);
      route.tokens = tokens;
      route.x = before.y;
      route.ids = unwritten<int>(pairs);
      route.weights = unwritten<float>(pairs);
      route.shared_gate = unwritten<float>(tokens);
      if (shared)
        *shared = {shared->up, shared->down, shared->activation, tokens, before.y, unwritten<bf16>(size)};
      const MoeOp op{route,
                     shared,
                     {routed.up, routed.down, routed.activation, top_k, false, tokens, before.y, route.ids,
                      route.weights, unwritten<bf16>(size), shared ? shared->y : nullptr, route.shared_gate}};
      Carver scratch;
      EXPECT_TRUE(skinny::LayerPlan::of(scratch, op));
      NormOp after = with_outputs(norm);
      after.x = op.experts.y;
      after.y = before.y;
      after.earlier_residual = before.residual;
      if (&used != &backend()) after.spare = nullptr;  // the product then rounds its own tokens
      bf16* projected = unwritten<bf16>(size_t{1} * tokens * next.rows);
      run_together({before, op, after, product(next, tokens, after.y, projected)}, &used);

      Vector all = results_of(after);
      append(all, read(projected, size_t{1} * tokens * next.rows));
      for (const Vector& more :
           {read(op.experts.y, size), read(route.ids, pairs), read(route.weights, pairs)})
        append(all, more);
      return all;
    });
  }
};

TEST_P(Skinny, NormalisesAndMultiplies) {
  // Two tiles on an SM; several rounds of tiles; a ragged last strip; more columns than the ring or the norm
  // holds.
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
  using Scoring = Routing::Scoring;
  constexpr Routing kRules[] = {{.top_k = 8, .normalize = true, .soft_cap = 0.5F},
                                {.top_k = 5, .scoring = Scoring::sigmoid, .scale = 2.5F},
                                {.top_k = 10, .normalize = true},
                                {.top_k = 22, .scoring = Scoring::sigmoid, .normalize = true},
                                {.top_k = Routing::kMaxTopK, .scoring = Scoring::sqrt_softplus},
                                {.top_k = 4, .scoring = Scoring::sigmoid, .groups = 7, .top_groups = 2},
                                {.top_k = 2, .scoring = Scoring::sparse_mixer, .jitter = 0.1F}};
  for (const int experts : {63, 133, 448, 896}) {
    const MlpOp routed = random_mlp(Format::bf16, experts, 64, 64, Activation::swiglu());
    for (const Routing& rule : kRules) {
      for (const int tokens : {1, 15}) {
        SCOPED_TRACE(fmt::format("top {} of {}, {} tokens", rule.top_k, experts, tokens));
        RouteOp route = random_router(rule, experts, 64);
        check_layer(tokens, route, routed);
        route.logit_bias = random_floats(experts);
        route.correction_bias = random_floats(experts);
        check_layer(tokens, route, routed);
        route.router = place(route.router);  // zeros, so that all tie
        route.logit_bias = route.correction_bias = nullptr;
        check_layer(tokens, route, routed);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Skinny, ::testing::Values("hopper"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
