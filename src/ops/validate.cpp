#include <cmath>

#include "core/check.h"
#include "expertly/activation.h"
#include "expertly/routing.h"

namespace expertly {

void Routing::validate(int num_experts) const {
  EX_CHECK(num_experts >= 1 && num_experts <= kMaxExperts, "the number of experts is {}, and must be 1 to {}",
           num_experts, kMaxExperts);
  EX_CHECK(top_k >= 1 && top_k <= kMaxTopK, "top_k is {}, and must be 1 to {}", top_k, kMaxTopK);
  EX_CHECK(groups >= 1 && num_experts % groups == 0, "{} experts do not divide into {} groups", num_experts,
           groups);
  EX_CHECK(top_groups >= 1 && top_groups <= groups, "top_groups is {}, and must be 1 to {}", top_groups,
           groups);
  const int group_size = num_experts / groups;
  EX_CHECK(top_k <= group_size * top_groups, "top_k is {}, but there are only {} experts to choose from",
           top_k, group_size * top_groups);
  EX_CHECK(group_score != GroupScore::top2_sum || top_groups == groups || group_size >= 2,
           "a group is scored by its two best experts, but {} groups leave one in each", groups);
  EX_CHECK(std::isfinite(scale), "the routing scale is {}", scale);
  EX_CHECK(std::isfinite(soft_cap) && soft_cap >= 0, "soft_cap is {}, and must be positive", soft_cap);
  EX_CHECK(std::isfinite(jitter) && jitter >= 0, "jitter is {}, and must be 0 or more", jitter);
  if (scoring == Scoring::sparse_mixer) {
    EX_CHECK(!normalize && groups == 1, "sparse_mixer takes neither normalize nor groups");
  } else {
    EX_CHECK(jitter == 0, "jitter applies to sparse_mixer only");
  }
}

void Activation::validate() const {
  EX_CHECK(limit > 0, "the activation's limit is {}, and must be positive", limit);
  EX_CHECK(beta > 0 && std::isfinite(beta), "the activation's beta is {}, and must be positive", beta);
  EX_CHECK(linear_beta > 0, "the activation's linear_beta is {}, and must be positive", linear_beta);
  EX_CHECK(std::isfinite(alpha) && std::isfinite(up_offset),
           "the activation's alpha is {} and its up_offset {}", alpha, up_offset);
  EX_CHECK(kind == Kind::swiglu || (limit == kUnbounded && alpha == 1 && up_offset == 0),
           "limit, alpha and up_offset apply to SwiGLU only");
  EX_CHECK(kind == Kind::situ || (beta == 1 && linear_beta == kUnbounded),
           "beta and linear_beta apply to SiTU only");
}

}  // namespace expertly
