// A single token's kernel against the streaming tiles, which the reference judges elsewhere.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/hopper/dense/plan.h"
#include "backends/hopper/gemv/plan.h"
#include "backends/same_bits_test.h"
#include "core/cuda_api.h"

namespace expertly::testing {
namespace {

constexpr Format kFormats[] = {Format::bf16,  Format::fp8,   Format::fp8_channel,
                               Format::nvfp4, Format::mxfp4, Format::int4};

class Gemv : public SameBitsTest {
 protected:
  bool is_under_test(const MoeOp& op) const override {
    Carver scratch(scratch_.data());
    plan_ = hopper::gemv::LayerPlan::of(scratch, op);
    return plan_.has_value();
  }

  // How many launches before `up` the last layer's shared expert began.
  int launches_ahead() const {
    return !plan_.value().ahead ? 0 : std::holds_alternative<LinearOp>(*plan_->ahead) ? 1 : 2;
  }

  mutable std::vector<std::byte> scratch_ = std::vector<std::byte>(1 << 20);
  mutable std::optional<hopper::gemv::LayerPlan> plan_;
};

TEST_P(Gemv, RunsALayerInEveryFormat) {
  for (const Format format : kFormats) {
    const Activation activation =
        format == Format::fp8_channel ? Activation::relu2() : Activation::situ(4, 25);
    const MlpOp routed = random_mlp(format, 9, 256, 384, activation);
    for (const Format other : {format, Format::bf16}) {
      SCOPED_TRACE(fmt::format("{} beside {}", name_of(format), name_of(other)));
      check_layer(1, random_router({other == format ? 3 : 8}, 9, 256), routed,
                  random_mlp(other, 1, 256, 640, activation));
    }
  }
}

// Softmax and sigmoid routers have variants of their own, if all the activations are SwiGLU.
TEST_P(Gemv, TakesAVariantThatHasTheLayersRules) {
  const Activation usual = Activation::swiglu(), other = Activation::relu2();
  for (const Format format : kFormats) {
    for (const auto& [routed, shared] : {std::pair{usual, usual}, {usual, other}, {other, usual}}) {
      const MlpOp experts = random_mlp(format, 5, 256, 128, routed);
      for (const Format beside : {format, Format::bf16}) {
        SCOPED_TRACE(fmt::format("{} beside {}", name_of(format), name_of(beside)));
        const MlpOp neighbour = random_mlp(beside, 1, 256, 256, shared);
        for (const auto scoring : {Routing::Scoring::softmax, Routing::Scoring::sigmoid})
          check_layer(1, random_router({.top_k = 3, .scoring = scoring}, 5, 256), experts, neighbour);
      }
    }
  }
}

// The shared expert runs beside the others, or one launch ahead, or two where the GEMV cannot fetch it.
TEST_P(Gemv, RunsWideLayers) {
  if (multiprocessor_count() < 128) GTEST_SKIP() << "the layers take 128 SMs";
  const MlpOp routed = random_mlp(Format::mxfp4, 6, 2880, 96, Activation::gpt_oss(7));
  check_layer(1, random_router({4}, 6, 2880), routed);
  for (const auto& [top_k, inner, ahead] : {std::tuple{4, 64, 0}, {6, 64, 1}, {4, 72, 2}}) {
    SCOPED_TRACE(fmt::format("top {}, beside {} rows", top_k, inner));
    check_layer(1, random_router({top_k}, 6, 2880), routed,
                random_mlp(Format::bf16, 1, 2880, inner, routed.activation));
    EXPECT_EQ(launches_ahead(), ahead);
  }
}

TEST_P(Gemv, RunsTheRouterBesideASharedExpert) {
  if (multiprocessor_count() < 128) GTEST_SKIP() << "the layer takes 128 SMs";
  for (const Format format : {Format::fp8, Format::nvfp4}) {
    SCOPED_TRACE(name_of(format));
    check_layer(1, random_router({8}, 9, 2304), random_mlp(format, 9, 2304, 128, Activation::swiglu()),
                random_mlp(format, 1, 2304, 1024, Activation::swiglu()));
    ASSERT_EQ(launches_ahead(), 1);
    EXPECT_TRUE(
        hopper::dense::plan_router(plan_.value().router.value(), std::get<LinearOp>(plan_->ahead.value())));
  }
}

// DeepSeek-V2-Lite's widths: the shared expert's strip is the longest, and the rings cannot hold all.
TEST_P(Gemv, GivesAWideSharedExpertAScheduler) {
  if (multiprocessor_count() < 128) GTEST_SKIP() << "the layer takes 128 SMs";
  for (const auto& [format, shared] :
       {std::pair{Format::nvfp4, Format::nvfp4}, {Format::int4, Format::bf16}}) {
    SCOPED_TRACE(fmt::format("{} beside {}", name_of(format), name_of(shared)));
    check_layer(1, random_router({6}, 6, 2048), random_mlp(format, 6, 2048, 1408, Activation::swiglu()),
                random_mlp(shared, 1, 2048, 2816, Activation::swiglu()));
    EXPECT_TRUE(plan_.value().down.problems[0].spares_scheduler);
  }
}

// Kimi-Linear's shape. Two experts stand for all, so the ids repeat. Some are out of range, as other ranks'
// are.
TEST_P(Gemv, SharesAWideDownByHalfStrips) {
  if (multiprocessor_count() < 128) GTEST_SKIP() << "the layer takes 128 SMs";
  constexpr int kHidden = 2304;
  const MlpOp routed = random_mlp(Format::fp8, 2, kHidden, 1024, Activation::swiglu());
  ExpertsOp op{
      routed.up,       routed.down, routed.activation,       8,
      false,           1,           random_rows(1, kHidden), upload(std::vector{-1, 0, 1, 1, 0, 1, 2, 0}),
      random_floats(8)};
  op.shared = random_rows(1, kHidden);
  op.shared_gate = random_floats(1);
  expect_the_same_bits([&](const Backend& used) {
    op.y = unwritten<bf16>(kHidden);
    EXPECT_TRUE(is_under_test({.experts = op}));
    run_together({op}, &used);
    return read(op.y, kHidden);
  });
}

TEST_P(Gemv, ChoosesAsTheRouterDoes) { check_choices(1, hopper::gemv::kMaxChoices); }

INSTANTIATE_TEST_SUITE_P(, Gemv, ::testing::Values("hopper"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
