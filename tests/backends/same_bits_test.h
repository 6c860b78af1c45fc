// A fixture that holds a kernel to the bits of the streaming tiles, which the reference judges elsewhere.
#pragma once

#include "backends/gpu/backend.h"
#include "core/check.h"
#include "support/backend_test.h"

namespace expertly::testing {

class SameBitsTest : public BackendTest {
 protected:
  // Whether the kernel under test can run this block.
  virtual bool is_under_test(const MoeOp& op) const = 0;

  // `run_on` runs some operations on a backend, with fresh outputs, and reads them.
  template <class Run>
  void expect_the_same_bits(const Run& run_on) {
    const gpu::GpuBackend tiled(gpu::Kernels::of_hopper(hopper::Form::streaming));
    const Vector own = run_on(stand_in_ ? *stand_in_ : backend()), expected = run_on(tiled);
    EXPECT_TRUE(own == expected) << "they differ by " << reference::relative_error(own, expected);
  }

  // It makes the product's y, which has `size` values.
  void check_product(LinearOp op, size_t size) {
    expect_the_same_bits([&](const Backend& used) {
      op.y = op.y_dtype == DType::f32 ? static_cast<void*>(unwritten<float>(size)) : unwritten<bf16>(size);
      run_together({op}, &used);
      return op.y_dtype == DType::f32 ? read(static_cast<float*>(op.y), size)
                                      : read(static_cast<bf16*>(op.y), size);
    });
  }

  // It makes the experts' y too.
  void check_experts(ExpertsOp op) {
    const size_t size = size_t{1} * op.tokens * op.down.rows;
    EXPECT_TRUE(is_under_test({.experts = op}));
    expect_the_same_bits([&](const Backend& used) {
      op.y = unwritten<bf16>(size);
      run_together({op}, &used);
      return read(op.y, size);
    });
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
      EXPECT_TRUE(is_under_test(op));
      NormOp after = with_outputs(norm);
      after.x = op.experts.y;
      after.y = before.y;
      after.earlier_residual = before.residual;
      if (&used != &backend() && &used != stand_in_)
        after.spare = nullptr;  // the product then rounds its own tokens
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

  // Layers under many rules of routing.
  void check_choices(int tokens, int most_choices = Routing::kMaxTopK) {
    using Scoring = Routing::Scoring;
    constexpr Routing kRules[] = {{.top_k = 8, .normalize = true, .soft_cap = 0.5F},
                                  {.top_k = 5, .scoring = Scoring::sigmoid, .scale = 2.5F},
                                  {.top_k = 10, .normalize = true},
                                  {.top_k = 22, .scoring = Scoring::sigmoid, .normalize = true},
                                  {.top_k = Routing::kMaxTopK, .scoring = Scoring::sqrt_softplus},
                                  {.top_k = 4, .scoring = Scoring::sigmoid, .groups = 7, .top_groups = 2},
                                  {.top_k = 2, .scoring = Scoring::sparse_mixer, .jitter = 0.1F}};
    for (const int experts : {70, 133, 448, 896}) {
      const MlpOp routed = random_mlp(Format::bf16, experts, 64, 64, Activation::swiglu());
      for (Routing rule : kRules) {
        rule.top_k = min(rule.top_k, most_choices);
        SCOPED_TRACE(fmt::format("top {} of {}, {} tokens", rule.top_k, experts, tokens));
        RouteOp route = random_router(rule, experts, 64);
        check_layer(tokens, route, routed);
        route.logit_bias = random_floats(experts);
        route.correction_bias = random_floats(experts);
        check_layer(tokens, route, routed);
        route.logit_bias = nullptr;
        check_layer(tokens, route, routed);
        route.router = place(route.router);  // zeros, so that all tie
        route.correction_bias = nullptr;
        check_layer(tokens, route, routed);
        route.logit_bias = upload(near_ties(experts));
        check_layer(tokens, route, routed);
      }
    }
  }

  // Logits of which the best differ only in their lowest bits.
  std::vector<float> near_ties(int experts) {
    std::vector<float> logits(experts);
    for (float& logit : logits) logit = 1 + 0x1p-23F * static_cast<float>(random_int(0, 40 * experts));
    return logits;
  }

  const Backend* stand_in_ = nullptr;  // if set, it is tested instead of backend()
};

}  // namespace expertly::testing
