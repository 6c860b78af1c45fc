// The router's kernel, and the others that sum by slices, against the streaming tiles.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/hopper/router.h"
#include "backends/same_bits_test.h"
#include "core/cuda_api.h"
#include "ops/route.h"

namespace expertly::testing {
namespace {

class Router : public SameBitsTest {
 protected:
  bool is_under_test(const MoeOp& /*op*/) const override { return true; }

  // Some rows end in a short slice, and in some a warp has several.
  static constexpr std::pair<int, int> kShapes[] = {
      {128, 2048}, {33, 2880}, {256, 7168}, {700, 1024}, {9, 336}};
};

// The weights of all chosen experts show the logits' bits.
TEST_P(Router, SumsInOneOrderForAnyNumberOfTokens) {
  const gpu::GpuBackend large(gpu::Kernels::of_hopper(hopper::Form::large));
  for (const auto& [experts, hidden] : kShapes) {
    RouteOp route = random_router({min(experts, Routing::kMaxTopK)}, experts, hidden);
    for (const int tokens : {1, 5, 16, 37, 64, 300, 4200}) {
      SCOPED_TRACE(fmt::format("{} x {}, {} tokens", experts, hidden, tokens));
      const size_t pairs = size_t{1} * tokens * route.rule.top_k;
      route.tokens = tokens;
      route.x = random_rows(tokens, hidden);
      const auto run_on = [&](const Backend& used) {
        route.ids = unwritten<int>(pairs);
        route.weights = unwritten<float>(pairs);
        route.shared_gate = unwritten<float>(tokens);
        run_together({route}, &used);
        Vector all = read(route.weights, pairs);
        append(all, read(route.shared_gate, tokens));
        return all;
      };
      expect_the_same_bits(run_on);
      EXPECT_TRUE(run_on(large) == run_on(backend()));
    }
  }
}

TEST_P(Router, TakesInTheNorm) {
  for (const auto& [experts, hidden] : kShapes) {
    const RouteOp route = random_router({8}, experts, hidden);
    const MlpOp routed = random_mlp(Format::bf16, experts, hidden, 8, Activation::swiglu());
    for (const int tokens : {1, 2, 3, 7, 13, 16}) {
      SCOPED_TRACE(fmt::format("{} x {}, {} tokens", experts, hidden, tokens));
      check_layer(tokens, route, routed);
    }
  }
}

// Without the fusion the results are the same, so no test of them would notice its loss.
TEST_P(Router, FusesTheNormOfAFewTokens) {
  RouteOp route = random_router({8}, 128, 2048);
  for (const int tokens : {1, 16, 17}) {
    const NormOp norm = with_outputs(random_norm(tokens, 2048));
    route.tokens = tokens;
    route.x = norm.y;
    Carver scratch(allocate(1 << 20));
    EXPECT_EQ(hopper::router::takes_in(router_product(route, scratch), norm), tokens <= 16);
  }
}

// With 63 experts and a shared gate, each 8 tokens take 16 blocks.
TEST_P(Router, LeavesHalfOfTheSmsFree) {
  RouteOp route = random_router({8}, 63, 2048);
  const int most = multiprocessor_count() / 2 / 16 * 8;
  for (const int tokens : {most, most + 1}) {
    route.tokens = tokens;
    Carver scratch(allocate(1 << 20));
    EXPECT_EQ(hopper::router::suits(router_product(route, scratch)), tokens == most);
  }
}

INSTANTIATE_TEST_SUITE_P(, Router, ::testing::Values("hopper"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
