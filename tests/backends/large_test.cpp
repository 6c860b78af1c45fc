// The large tiles against the streaming tiles. A tile's epilogue runs inside the next tile, so each thread
// block gets several, of every size.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/same_bits_test.h"

namespace expertly::testing {
namespace {

class Large : public SameBitsTest {
 protected:
  // FP8's tile needs two stages, and takes the second product only if TMA can store its rows.
  bool is_under_test(const MoeOp& op) const override {
    const ExpertsOp& experts = op.experts;
    if (!is_fp8(experts.up.format)) return true;
    return hopper::fills_wide_tiles(experts.up) && hopper::fills_wide_tiles(experts.down) &&
           experts.down.rows % 8 == 0;
  }

  // Low ids are common, so experts have from no tokens to several tiles.
  void check_skewed(Format format, int hidden, int inner, const Activation& activation, bool with_bias) {
    constexpr int kExperts = 90, kTokens = 1500, kTopK = 8;
    SCOPED_TRACE(fmt::format("{}, {} x {}, activation {}", name_of(format), hidden, inner,
                             static_cast<int>(activation.kind)));
    std::vector<int> ids(size_t{kTokens} * kTopK);
    for (int& id : ids) id = random_int(0, random_int(0, kExperts - 1));
    const ExpertsOp op{
        random_weights({format, kExperts, activation.gated() ? 2 : 1, inner, hidden}, with_bias).weights,
        random_weights({format, kExperts, 1, hidden, inner}, with_bias).weights,
        activation,
        kTopK,
        false,
        kTokens,
        random_rows(kTokens, hidden),
        upload(ids),
        random_floats(ids.size())};
    check_experts(op);
  }
};

// The last tile of rows ends in its first half, in its second, or with it.
TEST_P(Large, RunsFp8ExpertsOfRaggedShapes) {
  for (const auto& [hidden, inner] : {std::pair{272, 144}, {400, 208}, {256, 384}}) {
    for (const bool with_bias : {false, true})
      check_skewed(Format::fp8, hidden, inner, Activation::swiglu(), with_bias);
  }
}

// With 32 columns, a tile's first stage is also its last.
TEST_P(Large, RunsExpertsInTheOtherFormats) {
  for (const Format format : {Format::bf16, Format::nvfp4, Format::mxfp4, Format::int4}) {
    check_skewed(format, 288, 160, Activation::swiglu(), false);
    check_skewed(format, 160, 32, Activation::swiglu(), true);
  }
}

TEST_P(Large, HonoursEveryActivation) {
  for (const Activation& activation :
       {Activation::swiglu(0.5F), Activation::gpt_oss(1), Activation::geglu(), Activation::geglu_tanh(),
        Activation::relu2(), Activation::situ(4, 25)}) {
    check_skewed(Format::fp8, 144, 208, activation, false);
    check_skewed(Format::fp8_channel, 144, 144, activation, true);
    check_skewed(Format::bf16, 144, 80, activation, true);
  }
}

// In FP8, one with a gate falls to the medium tiles. TMA can store neither float32 nor 9,004 outputs.
TEST_P(Large, MultipliesDenseMatrices) {
  struct Shape {
    int parts, rows;
    DType dtype;
  };
  constexpr Shape kShapes[] = {
      {1, 9000, DType::bf16}, {2, 9000, DType::bf16}, {1, 9004, DType::bf16}, {1, 9000, DType::f32}};
  constexpr int kCols = 272;
  for (const Format format : {Format::fp8, Format::bf16}) {
    for (const auto& [parts, rows, dtype] : kShapes) {
      const Weights weights = random_weights({format, 1, parts, rows, kCols}).weights;
      for (const int tokens : {40, 65, 129, 520}) {
        SCOPED_TRACE(fmt::format("{}, {} x {} rows, {} tokens", name_of(format), parts, rows, tokens));
        LinearOp op = product(weights, tokens, random_rows(tokens, kCols), nullptr,
                              parts > 1 ? Activation::swiglu() : Activation{});
        op.y_dtype = dtype;
        op.scale = tokens == 65 ? 0.3F : 1;
        check_product(op, size_t{1} * tokens * rows);
      }
    }
  }
}

// The heads' outputs lie side by side, and none may spill into the next one's.
TEST_P(Large, MultipliesByHeads) {
  constexpr int kHeads = 50, kRows = 136, kCols = 128, kTokens = 300;
  check_product({.weights = random_weights({Format::bf16, kHeads, 1, kRows, kCols}).weights,
                 .tokens = kTokens,
                 .x = random_rows(kTokens, kHeads * kCols),
                 .x_stride = kHeads * kCols,
                 .y_stride = kHeads * kRows,
                 .x_step = kCols,
                 .y_step = kRows},
                size_t{kTokens} * kHeads * kRows);
}

// Here TMA fetches the gated tile's tokens.
TEST_P(Large, RunsADenseMlp) {
  constexpr int kHidden = 272, kTokens = 700;
  MlpOp op = random_mlp(Format::fp8, 1, kHidden, 4112, Activation::swiglu());
  op.tokens = kTokens;
  op.x = random_rows(kTokens, kHidden);
  for (const bool with_bias : {true, false}) {
    if (!with_bias) op.up.bias = op.down.bias = nullptr;
    expect_the_same_bits([&](const Backend& used) {
      op.y = unwritten<bf16>(size_t{kTokens} * kHidden);
      run_together({op}, &used);
      return read(op.y, size_t{kTokens} * kHidden);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Large, ::testing::Values("hopper_large"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
