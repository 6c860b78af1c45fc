#include "formats/numbers.h"

#include <gtest/gtest.h>

#include <array>

namespace expertly {
namespace {

// Each code encodes to itself, and a value halfway between two goes to the even one.
template <class Decode, class Encode>
void check_rounding(uint32_t largest_code, const Decode& decode, const Encode& encode) {
  for (uint32_t code = 0; code < largest_code; ++code) {
    const float middle = (decode(code) + decode(code + 1)) / 2;
    ASSERT_EQ(encode(decode(code)), code);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, INFINITY)), code + 1);
    ASSERT_EQ(decode(encode(-decode(code))), -decode(code));
  }
}

TEST(Numbers, E4m3FollowsItsDefinition) {
  for (int code = 0; code < 0x7F; ++code) {
    const int exponent = code >> 3;
    EXPECT_EQ(from_e4m3(code), std::ldexp((exponent ? 8 : 0) + code % 8, std::max(exponent, 1) - 10));
  }
  EXPECT_TRUE(std::isnan(from_e4m3(0x7F)) && std::isnan(from_e4m3(0xFF)));
  EXPECT_EQ(from_e4m3(to_e4m3(-1e9)), -448);
  check_rounding(0x7E, from_e4m3, to_e4m3);
}

TEST(Numbers, E2m1FollowsItsDefinition) {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (uint32_t code = 0; code < 16; ++code)
    EXPECT_EQ(from_e2m1(code), kMagnitudes.at(code % 8) * (code < 8 ? 1.0F : -1.0F));
  EXPECT_EQ(to_e2m1(100), 7);
  check_rounding(7, from_e2m1, to_e2m1);
}

TEST(Numbers, E8m0IsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) EXPECT_EQ(from_e8m0(code), std::ldexp(1.0, code - 127));
  EXPECT_TRUE(std::isnan(from_e8m0(255)));
}

TEST(Numbers, HalfPrecisionRoundsToEven) {
  EXPECT_EQ(from_f16(0x3C00), 1);
  EXPECT_EQ(from_f16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_f16(to_f16(65520)), INFINITY);
  EXPECT_TRUE(std::isnan(from_f16(to_f16(NAN))));
  check_rounding(0x7BFF, from_f16, to_f16);
}

TEST(Numbers, Bf16RoundsToEven) {
  EXPECT_TRUE(std::isnan(static_cast<float>(bf16(bits_as<float>(0x7F800001U)))));
  check_rounding(
      0x7E00, [](uint32_t code) { return bits_as<float>(code << 16); },
      [](float x) -> uint32_t { return bf16(x).bits; });
}

}  // namespace
}  // namespace expertly
