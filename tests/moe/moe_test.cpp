// The layer as a C++ program sees it: through the public header alone.
#include "expertly/moe.h"

#include <gmock/gmock.h>

#include <array>
#include <numbers>

namespace expertly {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kExperts = 4;
constexpr int64_t kWidth = 128;
constexpr float kSiluOfOne = 1 / (1 + 1 / std::numbers::e_v<float>);

// For the input (1, 0, ...), expert e gives (e + 1) * silu(1) in element 0, and the last two win.
class MoeTest : public ::testing::Test {
 protected:
  MoeTest() {
    for (int64_t e = 0; e < kExperts; ++e) {
      router_[e * kWidth] = e >= 2 ? 1 : 0;
      gate_up_[2 * e * kWidth * kWidth] = gate_up_[(2 * e + 1) * kWidth * kWidth] = 1;
      down_[e * kWidth * kWidth] = static_cast<float>(e + 1);
    }
    x_[0] = 1;
  }

  std::vector<NamedTensor> tensors() {
    return {{"gate.weight", {router_.data(), DType::f32, {kExperts, kWidth}}},
            {"experts.gate_up_proj", {gate_up_.data(), DType::f32, {kExperts, 2 * kWidth, kWidth}}},
            {"experts.down_proj", {down_.data(), DType::f32, {kExperts, kWidth, kWidth}}}};
  }

  // Every byte is 0xFF, which reads as NaN.
  Workspace workspace(size_t bytes) {
    scratch_.assign(bytes / sizeof(Line) + 1, {});
    for (Line& line : scratch_) line.bytes.fill(0xFF);
    return {scratch_.data(), bytes};
  }

  static Tensor row(std::vector<float>& values) {
    return {values.data(), DType::f32, {1, std::ssize(values)}};
  }

  struct alignas(256) Line {
    std::array<uint8_t, 256> bytes;
  };

  Moe moe_ = create_moe({.num_experts = kExperts,
                         .hidden_size = kWidth,
                         .intermediate_size = kWidth,
                         .routing = {.top_k = 2, .normalize = true}},
                        {.device = "cpu"});
  std::vector<float> router_ = std::vector<float>(kExperts * kWidth);
  std::vector<float> gate_up_ = std::vector<float>(kExperts * 2 * kWidth * kWidth);
  std::vector<float> down_ = std::vector<float>(kExperts * kWidth * kWidth);
  std::vector<float> x_ = std::vector<float>(kWidth);
  std::vector<float> y_ = std::vector<float>(kWidth, NAN);
  std::vector<Line> scratch_;
};

TEST_F(MoeTest, RoutesAndMixes) {
  moe_.load_weights(tensors());
  std::vector<int> ids(2);
  std::vector<float> weights(2);
  moe_.route(row(x_), {ids.data(), DType::i32, {1, 2}}, row(weights), workspace(moe_.scratch_bytes(1)));
  EXPECT_THAT(ids, ElementsAre(2, 3));
  EXPECT_THAT(weights, ElementsAre(0.5F, 0.5F));

  moe_.forward(row(x_), row(y_), workspace(moe_.scratch_bytes(1)));
  EXPECT_NEAR(y_[0], 3.5F * kSiluOfOne, 0.02F);
  EXPECT_THAT(std::vector(y_.begin() + 1, y_.end()), Each(0));
}

TEST_F(MoeTest, BorrowedExpertsSeeTheCallersChanges) {
  const BorrowedExperts experts{tensors()[1].tensor, tensors()[2].tensor};
  int id = 0;
  std::vector<float> weight = {1};
  down_[0] = 8;
  experts.run(row(x_), {&id, DType::i32, {1, 1}}, row(weight), row(y_),
              workspace(experts.scratch_bytes(1, 1)));
  EXPECT_NEAR(y_[0], 8 * kSiluOfOne, 0.04F);
}

TEST_F(MoeTest, NoTokensNeedNoMemory) {
  moe_.load_weights(tensors());
  const Tensor empty{nullptr, DType::bf16, {0, kWidth}};
  EXPECT_NO_THROW(moe_.forward(empty, empty, {}));
}

TEST_F(MoeTest, NamesWhatIsMissing) {
  const auto run = [&] { moe_.forward(row(x_), row(y_), workspace(256)); };
  EXPECT_THAT(run, ThrowsMessage<Error>(HasSubstr("gate.weight")));
  moe_.load_weights(tensors());
  EXPECT_THAT(run, ThrowsMessage<Error>(HasSubstr("the scratch has 256 bytes")));
}

}  // namespace
}  // namespace expertly
