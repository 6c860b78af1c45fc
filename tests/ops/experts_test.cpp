#include <climits>

#include "core/check.h"
#include "support/backend_test.h"

namespace expertly::testing {
namespace {

constexpr double kSiluOfOne = 0.7310585786;

struct Layer {
  TestWeights up, down;
  Activation activation;
  bool weight_on_input = false;
};

struct Tokens {
  int top_k;
  Vector x;
  std::vector<int> ids;
  Vector weights;
};

class Experts : public BackendTest {
 protected:
  Layer random_layer(Format format, int experts, int hidden, int inner,
                     Activation activation = Activation::swiglu(), bool with_bias = false) {
    return {random_weights({format, experts, activation.gated() ? 2 : 1, inner, hidden}, with_bias),
            random_weights({format, experts, 1, hidden, inner}, with_bias), activation};
  }

  // Given x = (1, 0, ...), expert e writes outputs[e] * activation(gate, up) to element 0.
  Layer probe(const Vector& outputs, Format format = Format::bf16, double gate = 1, double up = 1) {
    constexpr size_t kMatrix = size_t{128} * 128;
    const int experts = static_cast<int>(outputs.size());
    Vector first(2 * kMatrix * experts);
    Vector second(kMatrix * experts);
    for (int e = 0; e < experts; ++e) {
      first[2 * kMatrix * e] = gate;
      first[2 * kMatrix * e + kMatrix] = up;
      second[kMatrix * e] = outputs[e];
    }
    return {encode({format, experts, 2, 128, 128}, first), encode({format, experts, 1, 128, 128}, second),
            Activation::swiglu()};
  }

  static Tokens probe_tokens(int count, const std::vector<int>& ids, const Vector& weights) {
    Tokens tokens{static_cast<int>(ids.size()), Vector(size_t{128} * count), {}, {}};
    for (size_t t = 0; t < static_cast<size_t>(count); ++t) {
      tokens.x[128 * t] = 1;
      tokens.ids.insert(tokens.ids.end(), ids.begin(), ids.end());
      append(tokens.weights, weights);
    }
    return tokens;
  }

  // Skewed: low ids are common, and a token may name one twice.
  Tokens random_tokens(const Layer& layer, int count, int top_k) {
    const size_t pairs = static_cast<size_t>(count) * top_k;
    Tokens tokens{top_k, random(static_cast<size_t>(count) * layer.up.weights.cols), {}, random(pairs)};
    for (size_t i = 0; i < pairs; ++i)
      tokens.ids.push_back(random_int(0, random_int(0, layer.up.weights.experts - 1)));
    return tokens;
  }

  ExpertsOp op_for(const Layer& layer, const Tokens& tokens) {
    return {layer.up.weights,
            layer.down.weights,
            layer.activation,
            tokens.top_k,
            layer.weight_on_input,
            static_cast<int>(tokens.ids.size()) / tokens.top_k,
            upload(cast_to<bf16>(tokens.x)),
            upload(tokens.ids),
            upload(cast_to<float>(tokens.weights)),
            unwritten<bf16>(tokens.x.size())};
  }

  Vector outputs(const Layer& layer, const Tokens& tokens, int scratch_fill = 0xFF) {
    const ExpertsOp op = op_for(layer, tokens);
    run(op, scratch_fill);
    return read(op.y, tokens.x.size());
  }

  static Vector expected(const Layer& layer, const Tokens& tokens, bool fp8) {
    const int64_t hidden = layer.up.weights.cols;
    Vector y(tokens.x.size());
    for (size_t pair = 0; pair < tokens.ids.size(); ++pair) {
      const int64_t first = static_cast<int64_t>(pair) / tokens.top_k * hidden;
      const int id = tokens.ids[pair];
      Vector x = slice(tokens.x, first, hidden);
      for (double& value : x) value *= layer.weight_on_input ? tokens.weights[pair] : 1;
      const Vector inner = reference::linear(layer.up.decoded[id], layer.activation, x,
                                             fp8 && takes_fp8_tokens(layer.up.weights.format));
      const Vector output = reference::linear(layer.down.decoded[id], {}, inner,
                                              fp8 && takes_fp8_tokens(layer.down.weights.format));
      for (int i = 0; i < hidden; ++i)
        y[first + i] += output[i] * (layer.weight_on_input ? 1 : tokens.weights[pair]);
    }
    return y;
  }

  void check(const Layer& layer, int count, int top_k) {
    SCOPED_TRACE(fmt::format("{}, {} tokens", name_of(layer.up.weights.format), count));
    const Tokens tokens = random_tokens(layer, count, top_k);
    const Vector actual = outputs(layer, tokens);
    const bool fp8 = rounds_to_fp8(layer.up.weights.format) || rounds_to_fp8(layer.down.weights.format);
    EXPECT_LT(reference::relative_error(actual, expected(layer, tokens, false)), fp8 ? 0.06 : 0.01);
    if (fp8) {
      EXPECT_LT(reference::relative_error(actual, expected(layer, tokens, true)), 0.015);
    }
  }
};

TEST_P(Experts, MatchTheReferenceInEveryFormat) {
  for (const Format format : kStoredFormats) {
    const Layer layer = random_layer(format, 5, 192, 320);
    for (const int tokens : {1, 7, 250}) check(layer, tokens, 3);
  }
}

TEST_P(Experts, MultiplyMxfp4ByFp8Tokens) {
  const Layer layer = random_layer(Format::mxfp4_fp8, 5, 416, 352, Activation::gpt_oss(7), true);
  const bool offered = device_.is_gpu() && backend().name() != "cuda";
  EXPECT_EQ(backend().why_not(layer.up.weights).empty(), offered);
  if (!offered) return;
  for (const int tokens : {1, 7, 250}) check(layer, tokens, 3);
}

TEST_P(Experts, HonourBiasesActivationsAndWeightsOnTheInput) {
  for (const Format format : kStoredFormats) {
    for (const Activation& activation :
         {Activation::gpt_oss(1), Activation::relu2(), Activation::situ(4, 25)}) {
      Layer layer = random_layer(format, 3, 160, 160, activation, true);
      layer.weight_on_input = activation.kind == Activation::Kind::situ;
      check(layer, 40, 2);
    }
  }
}

TEST_P(Experts, TakeADifferentFormatForEachProduct) {
  Layer layer = random_layer(Format::fp8, 2, 160, 160);
  Layer other = random_layer(Format::bf16, 2, 160, 160);
  std::swap(layer.down, other.down);
  if (backend().name() == "mega") {
    EXPECT_THROW(check(layer, 300, 2), Error);
    return;
  }
  check(layer, 300, 2);
  check(other, 300, 2);
}

TEST_P(Experts, TakeTheMostExpertsAndTheLongestQueues) {
  check(random_layer(Format::bf16, Routing::kMaxExperts, 16, 8), 200, Routing::kMaxTopK);
  check(random_layer(Format::fp8, 2, 144, 144), 2500, 2);
}

TEST_P(Experts, TakeMoreTilesThanThereAreThreadBlocks) {
  for (const Format format : {Format::bf16, Format::fp8, Format::mxfp4})
    check(random_layer(format, 300, 32, 32), 300, 8);
  check(random_layer(Format::fp8, 60, 144, 208), 1100, 8);  // full tiles, of which the last go out in halves
}

TEST_P(Experts, TakeExpertsSoWideThatTheirTokensAreCopiedFirst) {
  for (const Format format : {Format::bf16, Format::fp8}) check(random_layer(format, 2, 144, 8192), 70, 2);
}

TEST_P(Experts, AddTheSharedExpertOnceAndUnscaled) {
  const Tokens tokens = probe_tokens(2, {0}, {2.5 / kSiluOfOne});
  ExpertsOp op = op_for(probe({1}), tokens);
  op.shared = op.x;
  run(op);
  EXPECT_NEAR(read(op.y, 1)[0], 3.5, 0.02);
  op.shared_gate = upload(std::vector<float>{0, 0.5});
  run(op);
  EXPECT_NEAR(read(op.y + 128, 1)[0], 3, 0.02);
}

TEST_P(Experts, ClampInEveryFormat) {
  for (const Format format : kStoredFormats) {
    Layer layer = probe({1}, format, 20, -20);
    layer.activation = Activation::swiglu(10);
    const double down = layer.down.decoded[0][0].values[0];
    EXPECT_NEAR(outputs(layer, probe_tokens(1, {0}, {1}))[0] / down, -99.995, 0.5) << name_of(format);
  }
}

TEST_P(Experts, SkipIdsOutOfRange) {
  const Layer layer = probe({1, 2});
  for (const int stray : {-1, 2, INT_MAX, INT_MIN}) {
    EXPECT_NEAR(outputs(layer, probe_tokens(1, {1, stray}, {0.5, NAN}))[0], kSiluOfOne, 0.005);
    EXPECT_EQ(outputs(layer, probe_tokens(3, {stray, stray}, {0.5, 0.5})), Vector(size_t{3} * 128));
  }
}

TEST_P(Experts, IgnoreUnusedExperts) {
  const Layer layer = probe({1, 2, 3, 4, 5, 6, 7, 8});
  const std::vector<uint8_t> nans(layer.up.weights.matrix(7).codes - layer.up.weights.codes, 0xFF);
  copy(layer.up.weights.codes, nans.data(), nans.size());
  const Vector y = outputs(layer, probe_tokens(129, {7}, {1}));
  for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], i % 128 == 0 ? 8 * kSiluOfOne : 0, 0.03);
}

TEST_P(Experts, TakeNoTokensWithNullPointers) {
  const Layer layer = probe({1}, Format::fp8);
  EXPECT_NO_THROW(
      backend().run(ExpertsOp{layer.up.weights, layer.down.weights, layer.activation, 1}, Context{}));
}

TEST_P(Experts, GiveATokenTheSameBitsWhateverSurroundsIt) {
  for (const Format format : {Format::bf16, Format::fp8, Format::nvfp4}) {
    const Layer layer = random_layer(format, 4, 192, 192);
    Tokens tokens = random_tokens(layer, 129, 3);
    const Tokens first{3,
                       slice(tokens.x, 0, 192),
                       {tokens.ids.begin(), tokens.ids.begin() + 3},
                       slice(tokens.weights, 0, 3)};
    const Vector alone = outputs(layer, first, 0);
    EXPECT_EQ(outputs(layer, first, 0xFF), alone);
    for (const double padding : {0.0, 1e30, double{NAN}}) {
      std::fill(tokens.x.begin() + 192, tokens.x.end(), padding);
      EXPECT_EQ(slice(outputs(layer, tokens), 0, 192), alone);
    }
    if (!device_.is_gpu()) continue;
    const ExpertsOp op = op_for(layer, first);
    usual_backend().run(op, {nullptr, allocate(usual_backend().scratch_bytes(op))});
    EXPECT_EQ(read(op.y, 192), alone) << name_of(format) << " differs between tile forms";
  }
}

TEST_P(Experts, SumInSlotOrder) {
  const Layer layer = probe({1, 1, 1});
  const ExpertsOp op = op_for(layer, probe_tokens(256, {0, 1, 2}, {0x1p25, 1, -0x1p25}));
  run(op);
  const Vector first = read(op.y, 128);
  for (int repeat = 0; repeat < 5; ++repeat) {
    run(op);
    const Vector y = read(op.y, size_t{256} * 128);
    for (int64_t token = 0; token < 256; ++token) ASSERT_EQ(slice(y, token * 128, 128), first);
  }
}

EX_ON_EVERY_TILE_FORM(Experts, "mega_streaming", "mega_medium");

}  // namespace
}  // namespace expertly::testing
