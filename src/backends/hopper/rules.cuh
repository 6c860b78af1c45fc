// What a variant of a kernel knows of a layer's routing and activation. of() writes that into the rule as
// constants, so the compiler leaves out the code for all others. variants.cuh says why that matters.
#pragma once

#include "expertly/activation.h"
#include "expertly/routing.h"

namespace expertly::hopper {

struct AnyRules {
  template <class Rule>
  __device__ static Rule of(const Rule& rule) {
    return rule;
  }
};

// One scoring with no soft cap, and SwiGLU or no activation.
template <Routing::Scoring kScoring>
struct UsualRules {
  using Kind = Activation::Kind;

  static bool has(const Routing& rule) { return rule.scoring == kScoring && rule.soft_cap == 0; }
  static bool has(const Activation& rule) { return rule.kind == Kind::identity || rule.kind == Kind::swiglu; }

  __device__ static Routing of(Routing rule) {
    rule.scoring = kScoring;
    rule.soft_cap = 0;
    return rule;
  }

  __device__ static Activation of(Activation rule) {
    rule.kind = rule.kind == Kind::identity ? Kind::identity : Kind::swiglu;
    return rule;
  }
};

// Calls body<Rules>() with the smallest variant that has all of these.
template <class Body, class... Rule>
void with_rules(const Body& body, const Rule&... rules) {
  using Softmax = UsualRules<Routing::Scoring::softmax>;
  using Sigmoid = UsualRules<Routing::Scoring::sigmoid>;
  if ((Softmax::has(rules) && ...)) return body.template operator()<Softmax>();
  if ((Sigmoid::has(rules) && ...)) return body.template operator()<Sigmoid>();
  body.template operator()<AnyRules>();
}

}  // namespace expertly::hopper
