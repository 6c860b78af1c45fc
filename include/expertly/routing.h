#pragma once

#include <cstdint>

namespace expertly {

// How a token picks its experts. Ties go to the lower index.
struct Routing {
  static constexpr int kMaxExperts = 1024;
  static constexpr int kMaxTopK = 32;

  enum class Scoring : uint8_t { softmax, sigmoid, sqrt_softplus, sparse_mixer };
  enum class GroupScore : uint8_t { max, top2_sum };

  int top_k = 1;
  Scoring scoring = Scoring::softmax;
  bool normalize = false;  // chosen weights sum to 1; with softmax, this is softmax after top-k
  float scale = 1;         // multiplies the weights last
  int groups = 1;          // experts form this many contiguous groups,
  int top_groups = 1;      // and only the best groups' experts can be chosen
  GroupScore group_score = GroupScore::max;
  bool logit_bias = false;       // the router has a bias of its own
  float soft_cap = 0;            // if positive, logits become cap * tanh(logit / cap)
  bool weight_on_input = false;  // expert(weight * x) instead of weight * expert(x)
  float jitter = 0;  // SparseMixer's: logits within twice this share of a winner's dilute its weight

  void validate(int num_experts) const;
  bool operator==(const Routing&) const = default;
};

}  // namespace expertly
