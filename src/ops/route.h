// One token's routing, for a team of any size.
#pragma once

#include "ops/formulas.h"
#include "ops/ops.h"

namespace expertly {

constexpr int kRouteLoads = 4;  // in flight at once: a single token waits for each round of them

EX_HD float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Words of working memory that route_token needs.
EX_HD int route_words(const RouteOp& op) { return 2 * op.experts + max(op.rule.groups, op.rule.top_k); }

// The router as an ordinary BF16 matrix, whose outputs 2e and 2e + 1 add up to logit e.
inline LinearOp router_product(const RouteOp& op, Carver& scratch) {
  const Weights halves{.rows = 2 * op.router.rows, .cols = op.router.cols, .codes = op.router.codes};
  auto* products = scratch.take<float>(static_cast<size_t>(op.tokens) * halves.rows);
  LinearOp product{halves, op.tokens, op.x, halves.cols, products, halves.rows, DType::f32};
  product.by_slices = true;
  return product;
}

// Zeroes the keys of the experts outside the best groups. choice(e) is expert e's biased score.
template <class Team, class Choice>
EX_HD void drop_weak_groups(Team team, const RouteOp& op, const Choice& choice, uint32_t* keys,
                            uint32_t* group_keys) {
  const Routing& rule = op.rule;
  const int group_size = op.experts / rule.groups;
  team.sync();
  for (int group = team.rank(); group < rule.groups; group += team.size()) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int e = group * group_size; e < (group + 1) * group_size; ++e) {
      const float value = choice(e);
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    group_keys[group] = sort_key(rule.group_score == Routing::GroupScore::max ? best : best + second);
  }
  team.sync();
  for (int e = team.rank(); e < op.experts; e += team.size()) {
    const uint64_t own = candidate(group_keys[e / group_size], e / group_size);
    int ahead = 0;
    for (int group = 0; group < rule.groups; ++group) ahead += candidate(group_keys[group], group) > own;
    if (ahead >= rule.top_groups) keys[e] = 0;
  }
}

EX_HD float capped(const Routing& rule, float logit) {
  return rule.soft_cap > 0 ? rule.soft_cap * tanhf(logit / rule.soft_cap) : logit;
}

// `top` and `total` are softmax's largest logit and denominator.
EX_HD float score_of(Routing::Scoring scoring, float logit, float top, float total) {
  switch (scoring) {
    case Routing::Scoring::softmax: return expf(logit - top) / total;
    case Routing::Scoring::sigmoid: return sigmoid(logit);
    case Routing::Scoring::sqrt_softplus: return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
    default: return logit;
  }
}

template <class Team, class Logit>
EX_HD float softmax_total(Team team, int experts, const Logit& logit, float top) {
  float total = 0;
  EX_ROLLED for (int e = team.rank(); e < experts; e += team.size()) total += expf(logit(e) - top);
  return team.sum(total);
}

EX_HD float final_weight(const Routing& rule, float score, float chosen_total) {
  return rule.scale * (rule.normalize ? score / (chosen_total + 1e-20F) : score);
}

// SparseMixer's weight: the winner's softmax share among the unchosen experts whose logits are near its own.
template <class Team, class Logit>
EX_HD float mixer_weight(Team team, const RouteOp& op, const Logit& logit, const uint32_t* keys, int winner) {
  const float own = logit(winner);
  float rivals = 0;
  for (int e = team.rank(); e < op.experts; e += team.size()) {
    const bool near = own - logit(e) <= 2 * op.rule.jitter * fmaxf(fabsf(logit(e)), own);
    if (near && keys[e] != 0 && e != winner) rivals += expf(logit(e) - own);
  }
  return 1 / (1 + team.sum(rivals));
}

template <class Team>
EX_HD int best_expert(Team team, const uint32_t* keys, int experts) {
  uint64_t best = 0;
  EX_ROLLED for (int first = team.rank(); first < experts; first += kRouteLoads * team.size()) {
    EX_UNROLL for (int i = 0; i < kRouteLoads; ++i) {
      const int e = first + i * team.size();
      best = max(best, candidate(e < experts ? keys[e] : 0, e));
    }
  }
  return index_of(team.max(best));
}

// Whether the choice is just the experts with the highest keys.
EX_HD bool is_plain_top_k(const RouteOp& op) {
  return op.rule.top_groups >= op.rule.groups && op.rule.scoring != Routing::Scoring::sparse_mixer &&
         !op.ids_given;
}

// kPlain promises is_plain_top_k(), which halves the code.
template <bool kPlain = false, class Team>
EX_HD void route_token(Team team, const RouteOp& op, const float* all_products, int64_t token,
                       uint32_t* words) {
  const Routing& rule = op.rule;
  const float* products = all_products + token * 2 * op.router.rows;
  uint32_t* keys = words;
  uint32_t* stored = words + op.experts;  // first the logits, then the scores
  const auto value = [&](int e) { return bits_as<float>(stored[e]); };
  const auto correction = [&](int e) { return op.correction_bias ? op.correction_bias[e] : 0; };

  float top = -INFINITY;
  float largest_correction = 0;
  for (int first = team.rank(); first < op.experts; first += kRouteLoads * team.size()) {
    float logits[kRouteLoads];
    EX_UNROLL for (int i = 0; i < kRouteLoads; ++i) {
      const int e = min(first + i * team.size(), op.experts - 1);
      logits[i] = products[2 * e] + products[2 * e + 1] + (op.logit_bias ? op.logit_bias[e] : 0);
      largest_correction = fmaxf(largest_correction, fabsf(correction(e)));
    }
    EX_UNROLL for (int i = 0; i < kRouteLoads; ++i) {
      if (first + i * team.size() >= op.experts) break;
      const float logit = capped(rule, logits[i]);
      stored[first + i * team.size()] = bits_as<uint32_t>(logit);
      top = fmaxf(top, logit);
    }
  }
  const bool corrected = team.max(largest_correction) > 0;

  float total = 0;
  if (rule.scoring == Routing::Scoring::softmax) {
    top = team.max(top);
    total = softmax_total(team, op.experts, value, top);
  }
  for (int e = team.rank(); e < op.experts; e += team.size()) {
    const float logit = value(e);
    const float score = score_of(rule.scoring, logit, top, total);
    stored[e] = bits_as<uint32_t>(score);
    // Every score rises with its logit, and logits stay apart where scores saturate.
    keys[e] = sort_key(corrected ? score + correction(e) : logit);
  }
  if (!kPlain && rule.top_groups < rule.groups) {
    drop_weak_groups(team, op, [&](int e) { return value(e) + correction(e); }, keys, words + 2 * op.experts);
  }
  team.sync();

  int* ids = op.ids + token * rule.top_k;
  uint32_t* chosen = words + 2 * op.experts;
  const bool mixer = !kPlain && rule.scoring == Routing::Scoring::sparse_mixer;
  const bool ids_given = !kPlain && op.ids_given;
  float chosen_total = 0;
  for (int slot = 0; slot < rule.top_k; ++slot) {
    const int winner = ids_given ? ids[slot] : best_expert(team, keys, op.experts);
    float weight = 0;
    if (winner >= 0 && winner < op.experts) {
      weight = mixer ? mixer_weight(team, op, value, keys, winner) : value(winner);
      if (winner % team.size() == team.rank()) keys[winner] = 0;
    }
    chosen_total += weight;
    if (slot % team.size() != team.rank()) continue;
    chosen[slot] = bits_as<uint32_t>(weight);
    if (!ids_given) ids[slot] = winner;
  }
  EX_ROLLED for (int slot = team.rank(); slot < rule.top_k; slot += team.size())
      op.weights[token * rule.top_k + slot] = final_weight(rule, bits_as<float>(chosen[slot]), chosen_total);
  if (op.router.rows > op.experts && team.rank() == 0) {
    op.shared_gate[token] = sigmoid(products[2 * op.experts] + products[2 * op.experts + 1]);
  }
}

}  // namespace expertly
