// A single token's kernel against the streaming tiles, which the reference judges elsewhere.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/gpu/backend.h"
#include "backends/hopper/gemv/plan.h"
#include "core/cuda_api.h"

namespace expertly::testing {
namespace {

constexpr Format kFormats[] = {Format::bf16,  Format::fp8,   Format::fp8_channel,
                               Format::nvfp4, Format::mxfp4, Format::int4};

class Gemv : public BackendTest {
 protected:
  // Each call of `make` gives a norm and the operation after it fresh outputs, and `outputs` reads them.
  template <class Make, class Outputs>
  void expect_the_same_bits(const Make& make, const Outputs& outputs) {
    const gpu::GpuBackend tiled(gpu::Kernels::of_hopper(hopper::Form::streaming));
    std::vector<Vector> results;
    for (const Backend* used : {&backend(), static_cast<const Backend*>(&tiled)}) {
      const auto [norm, op] = make();
      run_together({norm, op}, used);
      results.push_back(outputs(norm, op));
    }
    EXPECT_TRUE(results[0] == results[1])
        << "they differ by " << reference::relative_error(results[0], results[1]);
  }

  const float* random_floats(int count) { return upload(cast_to<float>(random(count))); }

  NormOp random_norm(int width) {
    return {.weight = random_floats(width),
            .eps = 1e-6F,
            .tokens = 1,
            .width = width,
            .x = upload(cast_to<bf16>(random(width))),
            .x_scale = 0.7F,
            .earlier_residual = random_floats(width)};
  }

  NormOp with_outputs(NormOp norm) {
    norm.y = unwritten<bf16>(norm.width);
    norm.residual = unwritten<float>(norm.width);
    return norm;
  }

  MlpOp random_mlp(Format format, int experts, int hidden, int inner, const Activation& activation) {
    return {random_weights({format, experts, activation.gated() ? 2 : 1, inner, hidden}, true).weights,
            random_weights({format, experts, 1, hidden, inner}, true).weights, activation, 1};
  }

  RouteOp random_router(const Routing& rule, int experts, int hidden) {
    return {rule,    experts, random_weights({Format::bf16_pair, 1, 1, experts + 1, hidden}).weights,
            nullptr, nullptr, 1};
  }

  void check_layer(RouteOp route, const MlpOp& routed, std::optional<MlpOp> shared) {
    const int hidden = routed.up.cols;
    const int top_k = route.rule.top_k;
    const NormOp norm = random_norm(hidden);
    const auto make = [&] {
      const NormOp own = with_outputs(norm);
      route.x = own.y;
      route.ids = unwritten<int>(top_k);
      route.weights = unwritten<float>(top_k);
      route.shared_gate = unwritten<float>(1);
      if (shared) *shared = {shared->up, shared->down, shared->activation, 1, own.y, unwritten<bf16>(hidden)};
      const MoeOp op{
          route,
          shared,
          {routed.up, routed.down, routed.activation, top_k, false, 1, own.y, route.ids, route.weights,
           unwritten<bf16>(hidden), shared ? shared->y : nullptr, route.shared_gate}};
      Carver scratch;
      EXPECT_TRUE(hopper::gemv::LayerPlan::of(scratch, op));
      return std::pair(own, op);
    };
    expect_the_same_bits(make, [&](const NormOp& /*norm*/, const MoeOp& op) {
      Vector all = read(op.experts.y, hidden);
      append(all, read(op.experts.ids, top_k));
      append(all, read(op.experts.weights, top_k));
      return all;
    });
  }
};

TEST_P(Gemv, RunsALayerInEveryFormat) {
  for (const Format format : kFormats) {
    const Activation activation =
        format == Format::fp8_channel ? Activation::relu2() : Activation::situ(4, 25);
    const MlpOp routed = random_mlp(format, 9, 256, 384, activation);
    for (const Format shared : {format, Format::bf16}) {
      SCOPED_TRACE(fmt::format("{} beside {}", name_of(format), name_of(shared)));
      check_layer(random_router({shared == format ? 3 : 8}, 9, 256), routed,
                  random_mlp(shared, 1, 256, 640, activation));
    }
  }
}

TEST_P(Gemv, RunsAWideLayerWithTheSharedExpertApart) {
  if (multiprocessor_count() < 90) GTEST_SKIP() << "the layer takes 90 SMs";
  const MlpOp routed = random_mlp(Format::mxfp4, 6, 2880, 96, Activation::gpt_oss(7));
  check_layer(random_router({4}, 6, 2880), routed, {});
  check_layer(random_router({6}, 6, 2880), routed, random_mlp(Format::bf16, 1, 2880, 64, routed.activation));
}

// Kimi-Linear's shape. Two experts stand for all, so the ids repeat. Some are out of range, as other ranks'
// are.
TEST_P(Gemv, SharesAWideDownByHalfStrips) {
  if (multiprocessor_count() < 128) GTEST_SKIP() << "the layer takes 128 SMs";
  constexpr int kHidden = 2304;
  const MlpOp routed = random_mlp(Format::fp8, 2, kHidden, 1024, Activation::swiglu());
  ExpertsOp op{routed.up,       routed.down, routed.activation, 8,
               false,           1,           nullptr,           upload(std::vector{-1, 0, 1, 1, 0, 1, 2, 0}),
               random_floats(8)};
  op.shared = upload(cast_to<bf16>(random(kHidden)));
  op.shared_gate = random_floats(1);
  const NormOp norm = random_norm(kHidden);
  const auto make = [&] {
    const NormOp own = with_outputs(norm);
    op.x = own.y;
    op.y = unwritten<bf16>(kHidden);
    Carver scratch;
    EXPECT_TRUE(hopper::gemv::LayerPlan::of(scratch, {.experts = op}));
    return std::pair(own, op);
  };
  expect_the_same_bits(make,
                       [&](const NormOp& /*norm*/, const ExpertsOp& done) { return read(done.y, kHidden); });
}

TEST_P(Gemv, ChoosesAsTheRouterDoes) {
  using Scoring = Routing::Scoring;
  constexpr Routing kRules[] = {{.top_k = 8, .normalize = true, .soft_cap = 0.5F},
                                {.top_k = 5, .scoring = Scoring::sigmoid, .scale = 2.5F},
                                {.top_k = 7, .scoring = Scoring::sqrt_softplus},
                                {.top_k = 4, .scoring = Scoring::sigmoid, .groups = 7, .top_groups = 2},
                                {.top_k = 2, .scoring = Scoring::sparse_mixer, .jitter = 0.1F}};
  for (const int experts : {63, 133, 259, 448}) {
    const MlpOp routed = random_mlp(Format::bf16, experts, 64, 64, Activation::swiglu());
    for (const Routing& rule : kRules) {
      SCOPED_TRACE(fmt::format("top {} of {}", rule.top_k, experts));
      RouteOp route = random_router(rule, experts, 64);
      check_layer(route, routed, {});
      route.logit_bias = random_floats(experts);
      route.correction_bias = random_floats(experts);
      check_layer(route, routed, {});
      route.router = place(route.router);  // zeros, so that all tie
      route.logit_bias = route.correction_bias = nullptr;
      check_layer(route, routed, {});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Gemv, ::testing::Values("hopper"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
