// The large FP8 tile against the streaming tiles. A tile's epilogue runs inside the next tile, so each thread
// block gets several, of every size.
#include "core/check.h"
#include "support/backend_test.h"

#if EX_HAS_CUDA
#include "backends/same_bits_test.h"

namespace expertly::testing {
namespace {

class Wide : public SameBitsTest {
 protected:
  // The tile needs two stages, and takes the second product only if TMA can store its rows.
  bool is_under_test(const MoeOp& op) const override {
    const ExpertsOp& experts = op.experts;
    return hopper::fills_wide_tiles(experts.up) && hopper::fills_wide_tiles(experts.down) &&
           experts.down.rows % 8 == 0;
  }

  // Low ids are common, so experts have from no tokens to several tiles.
  void check_experts(Format format, int hidden, int inner, const Activation& activation, bool with_bias) {
    constexpr int kExperts = 90, kTokens = 1500, kTopK = 8;
    SCOPED_TRACE(fmt::format("{}, {} x {}, activation {}", name_of(format), hidden, inner,
                             static_cast<int>(activation.kind)));
    std::vector<int> ids(size_t{kTokens} * kTopK);
    for (int& id : ids) id = random_int(0, random_int(0, kExperts - 1));
    ExpertsOp op{
        random_weights({format, kExperts, activation.gated() ? 2 : 1, inner, hidden}, with_bias).weights,
        random_weights({format, kExperts, 1, hidden, inner}, with_bias).weights,
        activation,
        kTopK,
        false,
        kTokens,
        random_rows(kTokens, hidden),
        upload(ids),
        random_floats(ids.size())};
    EXPECT_TRUE(is_under_test({.experts = op}));
    expect_the_same_bits([&](const Backend& used) {
      op.y = unwritten<bf16>(size_t{kTokens} * hidden);
      run_together({op}, &used);
      return read(op.y, size_t{kTokens} * hidden);
    });
  }
};

// The last tile of rows ends in its first half, in its second, or with it.
TEST_P(Wide, RunsExpertsOfRaggedShapes) {
  for (const auto& [hidden, inner] : {std::pair{272, 144}, {400, 208}, {256, 384}}) {
    for (const bool with_bias : {false, true})
      check_experts(Format::fp8, hidden, inner, Activation::swiglu(), with_bias);
  }
}

TEST_P(Wide, HonoursEveryActivation) {
  for (const Activation& activation :
       {Activation::swiglu(0.5F), Activation::gpt_oss(1), Activation::geglu(), Activation::geglu_tanh(),
        Activation::relu2(), Activation::situ(4, 25)}) {
    check_experts(Format::fp8, 144, 208, activation, false);
    check_experts(Format::fp8_channel, 144, 144, activation, true);
  }
}

// One with a gate has BF16 outputs, and so falls to the medium tiles.
TEST_P(Wide, MultipliesDenseMatrices) {
  constexpr int kRows = 9000, kCols = 272;
  for (const auto& [parts, dtype] : {std::pair{1, DType::bf16}, {2, DType::bf16}, {1, DType::f32}}) {
    const Weights weights = random_weights({Format::fp8, 1, parts, kRows, kCols}).weights;
    for (const int tokens : {40, 65, 520}) {
      SCOPED_TRACE(fmt::format("{} parts, {} tokens", parts, tokens));
      LinearOp op = product(weights, tokens, random_rows(tokens, kCols), nullptr,
                            parts > 1 ? Activation::swiglu() : Activation{});
      op.y_dtype = dtype;
      op.scale = tokens == 65 ? 0.3F : 1;
      const size_t size = size_t{1} * tokens * kRows;
      expect_the_same_bits([&](const Backend& used) {
        op.y = allocate(size * size_of(op.y_dtype));
        run_together({op}, &used);
        return op.y_dtype == DType::f32 ? read(static_cast<float*>(op.y), size)
                                        : read(static_cast<bf16*>(op.y), size);
      });
    }
  }
}

// Here TMA fetches the gated tile's tokens.
TEST_P(Wide, RunsADenseMlp) {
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

INSTANTIATE_TEST_SUITE_P(, Wide, ::testing::Values("hopper_large"), backend_name);

}  // namespace
}  // namespace expertly::testing
#endif
