#include <hwy/targets.h>

#include "core/check.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

class Linear : public BackendTest {
 protected:
  template <class Out = bf16>
  Vector multiply(const Backend& on, const Weights& weights, const Vector& x,
                  const Activation& activation = {}) {
    const int tokens = static_cast<int>(x.size()) / weights.cols;
    Out* y = unwritten<Out>(static_cast<size_t>(tokens) * weights.rows);
    const LinearOp op{weights,
                      tokens,
                      upload(cast_to<bf16>(x)),
                      weights.cols,
                      y,
                      weights.rows,
                      sizeof(Out) == 4 ? DType::f32 : DType::bf16,
                      activation};
    on.run(op, {nullptr, allocate(on.scratch_bytes(op))});
    return read(y, static_cast<size_t>(tokens) * weights.rows);
  }

  void check(const TestWeights& matrix, int tokens, const Activation& activation = {}) {
    const Weights& weights = matrix.weights;
    SCOPED_TRACE(fmt::format("{}, {} tokens, {} x {}, activation {}", name_of(weights.format), tokens,
                             weights.rows, weights.cols, static_cast<int>(activation.kind)));
    const Vector x = random(static_cast<size_t>(tokens) * weights.cols, 2);
    Vector expected;
    for (int64_t t = 0; t < tokens; ++t) {
      append(expected,
             reference::linear(matrix.decoded[0], activation, slice(x, t * weights.cols, weights.cols),
                               rounds_to_fp8(weights.format)));
    }
    EXPECT_LT(reference::relative_error(multiply(backend(), weights, x, activation), expected), 0.01);
  }

  // One-hot tokens read the weights back through the kernel.
  void check_every_code() {
    constexpr int kCols = 256;
    Vector identity(size_t{kCols} * kCols);
    for (size_t i = 0; i < kCols; ++i) identity[i * kCols + i] = 448;  // its FP8 scale is exactly 1
    for (const Format format : {Format::fp8, Format::nvfp4, Format::mxfp4, Format::int4}) {
      const int rows = format == Format::mxfp4 ? 232 : 120;
      const Weights weights = place({.format = format, .rows = rows, .cols = kCols});
      std::vector<uint8_t> codes(static_cast<size_t>(rows) * kCols);
      std::vector<uint8_t> scales(codes.size());
      for (size_t i = 0; i < codes.size(); ++i) {
        codes[i] = format == Format::fp8 && is_e4m3_nan(i) ? 0 : i * (format == Format::fp8 ? 1 : 37);
        scales[i] = i / kCols + i % 8 + (format == Format::mxfp4 ? 2 : 0);
      }
      run_job(StoreCodes{{{upload(codes), DType::u8, kCols}, weights}});
      if (is_four_bit(format)) {
        const Source source{upload(scales), format == Format::mxfp4 ? DType::e8m0 : DType::e4m3, kCols};
        run_job(StoreGroupScales{{source, weights}, Atom::scale_cols(format)});
      }
      const std::vector<float> ones(weights.scales_of_rows(rows), 1);
      copy(weights.scales, ones.data(), ones.size() * sizeof(float));

      const Vector decoded = decode(weights).decoded[0][0].values;
      const Vector read_back = multiply<float>(backend(), weights, identity);
      for (size_t i = 0; i < decoded.size(); ++i) {
        ASSERT_EQ(read_back[i % kCols * rows + i / kCols], 448 * decoded[i])
            << name_of(format) << ", weight " << i;
      }
    }
  }
};

TEST_P(Linear, MatchesTheReferenceAtEveryWidthOfTile) {
  for (const Format format : kStoredFormats) {
    const TestWeights matrix = random_weights({.format = format, .rows = 296, .cols = 320});
    for (const int tokens : {1, 9, 24, 32, 33, 64, 80, 96, 111, 128, 150, 190, 220, 256, 300})
      check(matrix, tokens);
  }
}

TEST_P(Linear, TakesRaggedShapesAndBiases) {
  for (const Format format : kStoredFormats) {
    for (const auto& [rows, cols] : {std::pair{1, 32}, {131, 96}, {576, 128}, {24, 1376}}) {
      check(random_weights({.format = format, .rows = rows, .cols = cols}, true), random_int(1, 70));
    }
  }
  check(random_weights({.rows = 40, .cols = 72}), 5);
}

TEST_P(Linear, HonoursEveryActivationInEveryFormat) {
  const Activation activations[] = {Activation::swiglu(), Activation::swiglu(1),   Activation::gpt_oss(2),
                                    Activation::geglu(),  Activation::relu2(),     Activation::situ(1.5, 2),
                                    Activation::situ(2),  Activation::geglu_tanh()};
  for (const Format format : kStoredFormats) {
    const TestWeights gated = random_weights({.format = format, .parts = 2, .rows = 200, .cols = 192}, true);
    const TestWeights plain = random_weights({.format = format, .rows = 200, .cols = 192}, true);
    for (const Activation& activation : activations)
      check(activation.gated() ? gated : plain, random_int(1, 140), activation);
  }
}

TEST_P(Linear, GathersRowsAndScalesFloatOutputs) {
  for (const Format format : {Format::bf16, Format::fp8}) {
    const TestWeights matrix = random_weights({.format = format, .rows = 259, .cols = 64});
    const Vector x = random(size_t{10} * 80);
    const std::vector<int> rows = {7, 0, 7, 9};
    auto* y = unwritten<float>(size_t{4} * 259);
    run(LinearOp{
        matrix.weights, 4, upload(cast_to<bf16>(x)), 80, y, 259, DType::f32, {}, 0.25F, upload(rows)});
    Vector expected;
    for (const int64_t row : rows) {
      append(expected,
             reference::linear(matrix.decoded[0], {}, slice(x, row * 80, 64), rounds_to_fp8(format), 0.25));
    }
    EXPECT_LT(reference::relative_error(read(y, expected.size()), expected),
              rounds_to_fp8(format) ? 0.01 : 1e-5);
  }
}

TEST_P(Linear, MultipliesEachHeadByItsOwnMatrix) {
  constexpr int64_t kHeads = 3;
  constexpr int kTokens = 70;
  const TestWeights stack = random_weights({.experts = kHeads, .rows = 136, .cols = 48});
  const Vector x = random(kTokens * kHeads * 64);
  bf16* y = upload(cast_to<bf16>(Vector(kTokens * kHeads * 144)));
  run(LinearOp{.weights = stack.weights,
               .tokens = kTokens,
               .x = upload(cast_to<bf16>(x)),
               .x_stride = kHeads * 64,
               .y = y,
               .y_stride = kHeads * 144,
               .x_step = 64,
               .y_step = 144});
  Vector expected;
  for (int64_t i = 0; i < kTokens * kHeads; ++i) {
    append(expected, reference::linear(stack.decoded[i % kHeads], {}, slice(x, i * 64, 48)));
    append(expected, Vector(8));
  }
  EXPECT_LT(reference::relative_error(read(y, expected.size()), expected), 0.01);
}

TEST_P(Linear, ATokenGetsTheSameBitsAloneAsInABatch) {
  for (const Format format : kStoredFormats) {
    const Weights weights = random_weights({.format = format, .rows = 136, .cols = 704}).weights;
    const Vector x = random(size_t{300} * 704);
    const Vector together = multiply<float>(backend(), weights, x);
    for (const int64_t token : {0, 157, 299}) {
      EXPECT_EQ(multiply<float>(usual_backend(), weights, slice(x, token * 704, 704)),
                slice(together, token * 136, 136))
          << name_of(format);
    }
  }
}

TEST_P(Linear, DecodesEveryCodeWithEveryScale) { check_every_code(); }

EX_ON_EVERY_TILE_FORM(Linear);

class CpuLinear : public Linear {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CpuLinear, IsRightWithEveryInstructionSet) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    for (const Format format : kStoredFormats) {
      const TestWeights matrix = random_weights({.format = format, .rows = 37, .cols = 166});
      for (const int tokens : {3, 23}) check(matrix, tokens);
    }
    for (const Format format : {Format::f16, Format::f32})
      check(random_weights({.format = format, .rows = 9, .cols = 37}), 3);
    check_every_code();
  }
}

TEST_P(CpuLinear, IsBatchInvariantWithEveryInstructionSet) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const Format format : kStoredFormats) {
      const int cols = random_int(1, 300);
      SCOPED_TRACE(fmt::format("{}, {}, {} columns", hwy::TargetName(target), name_of(format), cols));
      const TestWeights matrix = random_weights({.format = format, .rows = random_int(20, 70), .cols = cols});
      check(matrix, 1);
      const Vector x = random(size_t{13} * cols);
      const Vector all = multiply<float>(backend(), matrix.weights, x);
      for (int64_t tokens = 1; tokens < 13; ++tokens) {
        EXPECT_EQ(multiply<float>(backend(), matrix.weights, slice(x, 0, tokens * cols)),
                  slice(all, 0, tokens * matrix.weights.rows));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuLinear, ::testing::Values("cpu"), backend_name);

}  // namespace
}  // namespace expertly::testing
