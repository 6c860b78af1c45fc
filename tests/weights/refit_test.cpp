#include <gmock/gmock.h>

#include <cmath>

#include "expertly/moe.h"

namespace expertly {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kSize = 32;

auto fails_with(const char* text) { return ThrowsMessage<Error>(HasSubstr(text)); }

class RefitTest : public ::testing::Test {
 protected:
  // Every tensor is a view of one buffer, which the next call overwrites.
  std::vector<NamedTensor> weights(float value) {
    buffer_.assign(size_t{kSize} * kSize, value);
    const Tensor matrix{buffer_.data(), DType::f32, {kSize, kSize}};
    return {{"experts.0.gate_proj.weight", matrix},
            {"experts.0.up_proj.weight", matrix},
            {"experts.0.down_proj.weight", matrix}};
  }

  Moe loaded(float value) {
    Moe moe = create_moe({.num_experts = 1,
                          .hidden_size = kSize,
                          .intermediate_size = kSize,
                          .routing = {.top_k = 1},
                          .has_router = false},
                         {.weight_format = Format::nvfp4, .device = "cpu"});
    moe.load_weights(weights(value));
    return moe;
  }

 private:
  std::vector<float> buffer_;
};

TEST_F(RefitTest, OneTensorAtATimeEqualsAFreshLoad) {
  Moe moe = loaded(1);
  Refit refit = moe.refit();
  for (int i = 2; i >= 0; --i) {
    refit.load({{weights(2)[i]}});
    weights(NAN);
  }
  refit.commit();
  EXPECT_EQ(moe.weight_version(), 1);
  EXPECT_EQ(moe.checksums(), loaded(2).checksums());
  EXPECT_NE(moe.checksums(), loaded(1).checksums());
}

TEST_F(RefitTest, LeavingTheScopeWithoutACommitPutsWhatWasWrittenInDoubt) {
  Moe moe = loaded(1);
  moe.refit();
  EXPECT_EQ(moe.checksums(), loaded(1).checksums());

  moe.refit().load({{weights(2)[1]}});
  EXPECT_THAT([&] { moe.checksums(); }, fails_with("must still write experts.0.up_proj.weight"));
  moe.load_weights({{weights(1)[1]}}, true);
  EXPECT_EQ(moe.checksums(), loaded(1).checksums());
}

TEST_F(RefitTest, ANanEndsTheRefit) {
  Moe moe = loaded(1);
  Refit refit = moe.refit(true);
  EXPECT_THAT([&] { refit.load({{weights(NAN)[2]}}); }, fails_with("experts.0.down_proj.weight holds a NaN"));
  EXPECT_THAT([&] { refit.commit(); }, fails_with("this refit is over"));
  EXPECT_THAT([&] { moe.checksums(); }, fails_with("stopped half-way"));
}

TEST_F(RefitTest, AMovedRefitStaysOpen) {
  Moe moe = loaded(1);
  std::optional<Refit> first(moe.refit());
  first->load(weights(2));
  Refit second(std::move(*first));
  first.reset();
  second.commit();
  EXPECT_EQ(moe.checksums(), loaded(2).checksums());
}

}  // namespace
}  // namespace expertly
