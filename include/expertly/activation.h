#pragma once

#include <cstdint>
#include <limits>

namespace expertly {

// What happens between an MLP's two products, to the gate's output g and the up output u.
struct Activation {
  enum class Kind : uint8_t {
    identity,    // u
    swiglu,      // g' * sigmoid(alpha * g') * (u' + up_offset), with g' <= limit and |u'| <= limit
    geglu,       // gelu(g) * u
    geglu_tanh,  // the same with GELU's tanh approximation
    relu2,       // max(u, 0)^2; there is no gate
    situ,        // beta * tanh(g / beta) * sigmoid(g) * linear_beta * tanh(u / linear_beta)
  };
  static constexpr float kUnbounded = std::numeric_limits<float>::infinity();

  Kind kind = Kind::identity;
  float limit = kUnbounded;
  float alpha = 1;
  float up_offset = 0;
  float beta = 1;
  float linear_beta = kUnbounded;

  static Activation swiglu(float limit = kUnbounded) { return {.kind = Kind::swiglu, .limit = limit}; }
  static Activation gpt_oss(float limit = 7) {
    return {.kind = Kind::swiglu, .limit = limit, .alpha = 1.702F, .up_offset = 1};
  }
  static Activation geglu() { return {.kind = Kind::geglu}; }
  static Activation geglu_tanh() { return {.kind = Kind::geglu_tanh}; }
  static Activation relu2() { return {.kind = Kind::relu2}; }
  static Activation situ(float beta, float linear_beta = kUnbounded) {
    return {.kind = Kind::situ, .beta = beta, .linear_beta = linear_beta};
  }

  constexpr bool gated() const { return kind != Kind::identity && kind != Kind::relu2; }
  void validate() const;
  bool operator==(const Activation&) const = default;
};

}  // namespace expertly
