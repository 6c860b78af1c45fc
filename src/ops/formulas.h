// The scalar formulas that every backend shares.
#pragma once

#include <type_traits>

#include "expertly/activation.h"
#include "formats/numbers.h"
#ifdef __CUDACC__
#include "backends/ptx/registers.cuh"
#endif

namespace expertly {

// These two are approximations, whose error is far below BF16's rounding.
EX_HD float quick_sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return ptx::rcp_one_plus_exp2_approx(x * -1.44269504F);
#else
  // 2^power, as a whole power of two times a polynomial in the rest: unlike expf, this vectorises.
  const float power = max(min(x * -1.44269504F, 126.0F), -126.0F);
  constexpr float kRounder = 0x1.8p23F;
  const float rounded = power + kRounder;
  const float rest = (power - (rounded - kRounder)) * 0.69314718F;
  const float series =
      1 + rest * (1 + rest * (1.0F / 2 + rest * (1.0F / 6 + rest * (1.0F / 24 + rest * (1.0F / 120)))));
  return 1 / (1 + series * bits_as<float>((bits_as<uint32_t>(rounded) + 127) << 23));
#endif
}

EX_HD float quick_tanh(float x) {
#ifdef __CUDA_ARCH__
  return ptx::tanh_approx(x);
#else
  return tanhf(x);
#endif
}

// Unlike fminf, it lets a NaN through.
EX_HD float at_most(float x, float limit) {
#ifdef __CUDA_ARCH__
  return ptx::min_nan(x, limit);
#else
  return min(x, limit);
#endif
}

template <class Activate>
constexpr bool kTakesGate = std::is_invocable_v<Activate, float, float>;

// Calls body(f), where f(gate, up) or f(up) is the activation, so that the choice stays out of the
// caller's loop.
template <class Body>
EX_HD void with_activation(const Activation& a, const Body& body) {
  using Kind = Activation::Kind;
  switch (a.kind) {
    case Kind::identity: return body([](float up) { return up; });
    case Kind::relu2: return body([](float up) { return up < 0 ? 0 : up * up; });
    case Kind::swiglu:
      return body([&](float gate, float up) {
        gate = at_most(gate, a.limit);
        return gate * quick_sigmoid(a.alpha * gate) * (a.up_offset - at_most(-at_most(up, a.limit), a.limit));
      });
    case Kind::geglu:
      return body([](float gate, float up) { return 0.5F * gate * (1 + erff(gate * 0.70710678F)) * up; });
    case Kind::geglu_tanh:
      return body([](float gate, float up) {
        return gate * quick_sigmoid(1.59576912F * fmaf(0.044715F * gate * gate, gate, gate)) * up;
      });
    case Kind::situ:
      return body([&, over_beta = 1 / a.beta, over_linear = 1 / a.linear_beta,
                   factor = a.beta / 2 * (1 / a.linear_beta > 0 ? a.linear_beta : 1)](float gate, float up) {
        // The sigmoid is (1 + tanh(gate / 2)) / 2: one special-function instruction rather than two.
        const float capped_gate = quick_tanh(gate * over_beta);
        const float capped_up = over_linear > 0 ? quick_tanh(up * over_linear) : up;
        return fmaf(capped_gate, quick_tanh(0.5F * gate), capped_gate) * (capped_up * factor);
      });
  }
}

// An integer that sorts as the float does, with NaN lowest but above 0, which callers use for "none".
EX_HD uint32_t sort_key(float x) {
  x += 0.0F;  // turns -0 into 0
  if (is_nan(x)) return 1;
  const auto word = bits_as<uint32_t>(x);
  return word >> 31 ? ~word : word | 0x80000000U;
}

// Ranks candidates by key, and then by the lower index, so that one integer maximum picks the winner.
EX_HD uint64_t candidate(uint32_t key, int index) {
  return uint64_t{key} << 32 | ~static_cast<uint32_t>(index);
}
EX_HD int index_of(uint64_t candidate) { return static_cast<int>(~static_cast<uint32_t>(candidate)); }

}  // namespace expertly
