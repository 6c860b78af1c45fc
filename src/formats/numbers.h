// Small floating-point formats, in portable code that gives the same bits on the host and on a GPU.
#pragma once

#include <cmath>
#include <cstring>

#include "core/common.h"
#include "expertly/tensor.h"

namespace expertly {

constexpr float kE4m3Max = 448;
constexpr float kE2m1Max = 6;

constexpr bool is_wide_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

template <class To, class From>
EX_HD To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

EX_HD float power_of_two(int exponent) { return bits_as<float>((exponent + 127) << 23); }

// The least power of two that is not below a positive, normal x.
EX_HD float ceil_to_power_of_two(float x) {
  return bits_as<float>((bits_as<uint32_t>(x) + 0x7FFFFFU) & 0x7F800000U);
}

EX_HD bool is_finite(float x) { return (bits_as<uint32_t>(x) & 0x7F800000U) != 0x7F800000U; }
EX_HD bool is_nan(float x) { return (bits_as<uint32_t>(x) & 0x7FFFFFFFU) > 0x7F800000U; }

struct bf16 {
  uint16_t bits;

  bf16() = default;
  EX_HD explicit bf16(float x) {
    const auto word = bits_as<uint32_t>(x);
    bits = is_nan(x) ? 0x7FFF : static_cast<uint16_t>((word + 0x7FFFU + ((word >> 16) & 1)) >> 16);
  }
  EX_HD explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

// A sign bit, then exponent and mantissa, with subnormals. The callers deal with the special codes.
template <int kExponentBits, int kMantissaBits>
struct MiniFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissaBits;

  EX_HD static float decode(uint32_t code) {
    const uint32_t rest = code & ((1U << kSignBit) - 1);
    const float magnitude = rest >> kMantissaBits
                                ? bits_as<float>((rest + kRebias) << kDropped)
                                : static_cast<float>(rest) * power_of_two(1 - kBias - kMantissaBits);
    return bits_as<float>(bits_as<uint32_t>(magnitude) | (code >> kSignBit) << 31);
  }

  // To nearest, ties to even; magnitudes stop at `largest`.
  EX_HD static uint32_t encode(float x, float largest) {
    const float magnitude = min(fabsf(x), largest);
    const auto word = bits_as<uint32_t>(magnitude);
    const uint32_t normal =
        ((word + (1U << (kDropped - 1)) - 1 + ((word >> kDropped) & 1)) >> kDropped) - kRebias;
    // Adding a number whose last place is one subnormal step makes the hardware round.
    const float carrier = power_of_two(24 - kBias - kMantissaBits);
    const uint32_t subnormal = bits_as<uint32_t>(magnitude + carrier) - bits_as<uint32_t>(carrier);
    const uint32_t sign = bits_as<uint32_t>(x) >> 31;
    return (magnitude < power_of_two(1 - kBias) ? subnormal : normal) | sign << kSignBit;
  }
};

EX_HD bool is_e4m3_nan(uint8_t code) { return (code & 0x7F) == 0x7F; }
EX_HD float from_e4m3(uint8_t code) { return is_e4m3_nan(code) ? NAN : MiniFloat<4, 3>::decode(code); }
EX_HD uint8_t to_e4m3(float x) { return static_cast<uint8_t>(MiniFloat<4, 3>::encode(x, kE4m3Max)); }

EX_HD float from_e2m1(uint32_t code) { return MiniFloat<2, 1>::decode(code); }
EX_HD uint32_t to_e2m1(float x) { return MiniFloat<2, 1>::encode(x, kE2m1Max) & 15; }

EX_HD float from_int4(uint32_t code) { return static_cast<float>(code) - 8; }
EX_HD uint32_t to_int4(float x) { return static_cast<uint32_t>(rintf(fminf(fmaxf(x, -8), 7)) + 8); }

EX_HD float from_e8m0(uint8_t code) {
  return code == 255 ? NAN : bits_as<float>(code == 0 ? 0x400000U : uint32_t{code} << 23);
}

EX_HD float from_f16(uint16_t code) {
  if ((code & 0x7C00) != 0x7C00) return MiniFloat<5, 10>::decode(code);
  return bits_as<float>((code & 0x8000U) << 16 | 0x7F800000U | (code & 0x3FFU) << 13);
}

EX_HD uint16_t to_f16(float x) {
  // 65536 has infinity's code.
  return is_nan(x) ? 0x7FFF : static_cast<uint16_t>(MiniFloat<5, 10>::encode(x, 65536));
}

EX_HD float load_float(const void* array, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::bf16: return static_cast<float>(static_cast<const bf16*>(array)[index]);
    case DType::f16: return from_f16(static_cast<const uint16_t*>(array)[index]);
    case DType::e4m3: return from_e4m3(static_cast<const uint8_t*>(array)[index]);
    case DType::e8m0: return from_e8m0(static_cast<const uint8_t*>(array)[index]);
    default: return static_cast<const float*>(array)[index];
  }
}

EX_HD void store_float(void* array, DType dtype, int64_t index, float value) {
  switch (dtype) {
    case DType::bf16: static_cast<bf16*>(array)[index] = bf16(value); break;
    case DType::f16: static_cast<uint16_t*>(array)[index] = to_f16(value); break;
    default: static_cast<float*>(array)[index] = value;
  }
}

}  // namespace expertly
