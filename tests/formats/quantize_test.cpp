#include "ops/encode.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

using Quantize = BackendTest;

TEST_P(Quantize, StaysWithinEachFormatsError) {
  const Vector values = random(size_t{200} * 1184, 0.02);
  for (const Format format : kStoredFormats) {
    const Vector decoded = encode({.format = format, .rows = 200, .cols = 1184}, values).decoded[0][0].values;
    const double limit = format == Format::bf16    ? 0
                         : is_fp8(format)          ? 0.028
                         : format == Format::mxfp4 ? 0.115
                                                   : 0.1;
    EXPECT_LE(reference::relative_error(decoded, values), limit) << name_of(format);
  }
}

TEST_P(Quantize, GivesTheSameBytesAsTheCpu) {
  std::vector<float> values = cast_to<float>(random(size_t{130} * 352));
  std::fill_n(values.begin(), 352, 0.0F);
  for (const Format format : kStoredFormats) {
    const Weights shape{.format = format, .rows = 130, .cols = 352, .scattered = backend().scatters(format)};
    const size_t bytes = shape.placed_bytes();
    const Memory expected({}, bytes);
    Carver memory(expected.data());
    const Source source{values.data(), DType::f32, 352};
    float amax = 0;
    cpu_backend().run(Measure{source, 130, 352, &amax, {}}, nullptr);
    cpu_backend().run(encode_job(source, shape.place(memory), &amax), nullptr);
    const Weights actual = encode(shape, {values.begin(), values.end()}).weights;
    EXPECT_EQ(download(actual.codes, bytes), std::vector(expected.data(), expected.data() + bytes))
        << name_of(format);
  }
}

TEST_P(Quantize, Mxfp4HasTheSameValuesForFp8Tokens) {
  const Source source{upload(cast_to<float>(random(size_t{20} * 160))), DType::f32, 160};
  const auto quantized = [&](Format format) {
    const Weights weights = place({.format = format, .rows = 20, .cols = 160});
    run_job(encode_job(source, weights, nullptr));
    return decode(weights).decoded[0][0].values;
  };
  EXPECT_EQ(quantized(Format::mxfp4_fp8), quantized(Format::mxfp4));
}

TEST_P(Quantize, ScatteredCodesReadAndSumAsPlainOnes) {
  const Source source{upload(cast_to<float>(random(size_t{20} * 160))), DType::f32, 160};
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    std::vector<Vector> decoded;
    uint64_t* sums = upload(std::vector<uint64_t>(2));
    for (const bool scattered : {false, true}) {
      Weights weights = place({.format = format, .rows = 20, .cols = 160});
      weights.scattered = scattered;
      run_job(encode_job(source, weights, upload(std::vector{4.0F})));
      run_job(Checksum{weights.codes, weights.bytes_of_rows(20), 0, sums + decoded.size(),
                       scattered ? Atom::bytes(format) : 0});
      decoded.push_back(decode(weights).decoded[0][0].values);
    }
    EXPECT_EQ(decoded[0], decoded[1]);
    EXPECT_EQ(download(sums, 2)[0], download(sums, 2)[1]);
  }
}

TEST_P(Quantize, RaisesTheAlarmOnValuesThatAreNotFinite) {
  for (const Format format : kStoredFormats) {
    for (const float last : {1.0F, NAN, -INFINITY}) {
      std::vector<float> values(size_t{9} * 64, 1);
      values.back() = last;
      const Source source{upload(values), DType::f32, 64};
      const Alarm alarm{upload(std::vector{0}), 7};
      float* amax = upload(std::vector{0.0F});
      if (has_matrix_scale(format)) run_job(Measure{source, 9, 64, amax, alarm});
      run_job(encode_job(source, place({.format = format, .rows = 9, .cols = 64}), amax, alarm));
      EXPECT_EQ(download(alarm.flag, 1)[0], last == 1 ? 0 : 7) << name_of(format);
    }
  }
}

TEST_P(Quantize, ResmoothingMakesPowersOfTwoAndIsIdempotent) {
  const TestWeights before = random_weights({.format = Format::fp8, .rows = 200, .cols = 320});
  run_job(Resmooth{before.weights});
  const Vector once = decode(before.weights).decoded[0][0].values;
  EXPECT_LT(reference::relative_error(once, before.decoded[0][0].values), 0.03);
  for (const double scale : read(before.weights.scales, 6))
    EXPECT_EQ(scale, std::exp2(std::round(std::log2(scale))));
  run_job(Resmooth{before.weights});
  EXPECT_EQ(decode(before.weights).decoded[0][0].values, once);
}

EX_ON_EVERY_BACKEND(Quantize);

}  // namespace
}  // namespace expertly::testing
