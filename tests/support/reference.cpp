#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

namespace expertly::reference {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double sum(const Vector& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Vector softmax(Vector logits) {
  const double top = std::ranges::max(logits);
  for (double& value : logits) value = std::exp(value - top);
  const double total = sum(logits);
  for (double& value : logits) value /= total;
  return logits;
}

std::vector<int> descending(const Vector& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

double round_mantissa(double x, int bits, int least_exponent) {
  if (x == 0) return 0;
  const double step = std::ldexp(1.0, std::max(std::ilogb(x), least_exponent) - bits);
  return std::nearbyint(x / step) * step;
}

void round_to_fp8(Vector& x) {
  for (double& value : x) value = round_mantissa(value, 7, -126);
  for (size_t first = 0; first < x.size(); first += 128) {
    const size_t end = std::min(first + 128, x.size());
    double amax = 1e-20;
    for (size_t i = first; i < end; ++i) amax = std::max(amax, std::abs(x[i]));
    for (size_t i = first; i < end; ++i) x[i] = round_mantissa(x[i] * 448 / amax, 3, -6) * amax / 448;
  }
}

}  // namespace

double activate(const Activation& a, double gate, double up) {
  using Kind = Activation::Kind;
  switch (a.kind) {
    case Kind::identity: return up;
    case Kind::relu2: return std::pow(std::max(up, 0.0), 2);
    case Kind::geglu: return gate * (1 + std::erf(gate / std::numbers::sqrt2)) / 2 * up;
    case Kind::geglu_tanh:
      return gate * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3)))) /
             2 * up;
    case Kind::situ:
      return a.beta * std::tanh(gate / a.beta) * sigmoid(gate) *
             (std::isinf(a.linear_beta) ? up : a.linear_beta * std::tanh(up / a.linear_beta));
    case Kind::swiglu: break;
  }
  gate = std::min<double>(gate, a.limit);
  return gate * sigmoid(a.alpha * gate) * (std::clamp<double>(up, -a.limit, a.limit) + a.up_offset);
}

Vector linear(const Parts& parts, const Activation& activation, Vector x, bool fp8, double scale) {
  if (fp8) round_to_fp8(x);
  const auto product = [&](const Matrix& matrix, int row) {
    const double total =
        std::inner_product(x.begin(), x.end(), matrix.values.begin() + int64_t{row} * matrix.cols, 0.0);
    return total * scale + (matrix.bias.empty() ? 0 : matrix.bias[row]);
  };
  Vector y(parts[0].rows);
  for (int row = 0; row < parts[0].rows; ++row) {
    y[row] = activate(activation, parts.size() > 1 ? product(parts[0], row) : 0, product(parts.back(), row));
  }
  return y;
}

Choice route(const Routing& rule, Vector logits, const Vector& correction) {
  for (double& logit : logits)
    logit = rule.soft_cap > 0 ? rule.soft_cap * std::tanh(logit / rule.soft_cap) : logit;
  Vector scores = softmax(logits);
  if (rule.scoring == Routing::Scoring::sigmoid) std::ranges::transform(logits, scores.begin(), sigmoid);
  if (rule.scoring == Routing::Scoring::sqrt_softplus) {
    std::ranges::transform(logits, scores.begin(),
                           [](double z) { return std::sqrt(std::log1p(std::exp(z))); });
  }
  Vector ranking = scores;
  for (size_t e = 0; e < correction.size(); ++e) ranking[e] += correction[e];

  const auto size = static_cast<int64_t>(ranking.size()) / rule.groups;
  Vector group_scores;
  for (int group = 0; group < rule.groups; ++group) {
    Vector members(ranking.begin() + group * size, ranking.begin() + (group + 1) * size);
    std::ranges::sort(members, std::greater());
    group_scores.push_back(rule.group_score == Routing::GroupScore::max ? members[0]
                                                                        : members[0] + members[1]);
  }
  const std::vector<int> groups = descending(group_scores);
  for (int rank = rule.top_groups; rank < rule.groups; ++rank) {
    std::fill_n(ranking.begin() + groups[rank] * size, size, -std::numeric_limits<double>::infinity());
  }

  Choice choice{descending(ranking), {}};
  choice.ids.resize(rule.top_k);
  for (const int id : choice.ids) choice.weights.push_back(scores[id]);
  const double total = rule.normalize ? sum(choice.weights) : 1;
  for (double& weight : choice.weights) weight *= rule.scale / total;
  return choice;
}

Vector rms_norm(Vector x, const Vector& weight, double eps) {
  const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + eps);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] / rms;
  return x;
}

Vector rotate(Vector x, const Vector& frequencies, int position, bool interleaved, double amplitude) {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    double& a = x[interleaved ? 2 * pair : pair];
    double& b = x[interleaved ? 2 * pair + 1 : pair + frequencies.size()];
    const double angle = std::atan2(b, a) + position * frequencies[pair];
    const double length = std::hypot(a, b) * amplitude;
    a = length * std::cos(angle);
    b = length * std::sin(angle);
  }
  return x;
}

Vector attend(const Vector& query, const std::vector<Vector>& keys, const std::vector<Vector>& values,
              double scale, double sink) {
  Vector logits;
  for (const Vector& key : keys) logits.push_back(scale * dot(query, key));
  logits.push_back(sink);
  const Vector weights = softmax(logits);
  Vector y(values[0].size());
  for (size_t key = 0; key < values.size(); ++key) {
    for (size_t i = 0; i < y.size(); ++i) y[i] += weights[key] * values[key][i];
  }
  return y;
}

Vector pool(const std::vector<Vector>& values, const std::vector<Vector>& gates) {
  Vector pooled(values[0].size());
  for (size_t c = 0; c < pooled.size(); ++c) {
    double total = 0;
    for (const Vector& gate : gates) total += std::exp(gate[c]);
    for (size_t i = 0; i < values.size(); ++i) pooled[c] += std::exp(gates[i][c]) / total * values[i][c];
  }
  return pooled;
}

std::vector<int> best_keys(const Vector& queries, const Vector& weights, std::span<const Vector> keys,
                           int budget) {
  Vector scores;
  for (const Vector& key : keys) {
    double& score = scores.emplace_back();
    for (size_t head = 0; head < weights.size(); ++head)
      score += weights[head] *
               std::max(std::inner_product(key.begin(), key.end(), &queries[head * key.size()], 0.0), 0.0);
  }
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int key) { return scores[key]; });
  order.resize(std::min<size_t>(budget, keys.size()));
  std::ranges::sort(order);
  return order;
}

Vector sampling_distribution(const Vector& logits, const SampleRule& rule) {
  const std::vector<int> order = descending(logits);
  Vector kept;
  for (const int token : order) kept.push_back(logits[token] / rule.temperature);
  if (rule.top_k > 0) kept.resize(std::min<size_t>(kept.size(), rule.top_k));
  kept = softmax(kept);
  size_t count = 0;
  double mass = 0;
  while (count < kept.size() && mass < rule.top_p) mass += kept[count++];
  Vector distribution(logits.size());
  for (size_t rank = 0; rank < count; ++rank) distribution[order[rank]] = kept[rank] / mass;
  return distribution;
}

double relative_error(const Vector& actual, const Vector& expected) {
  if (actual.size() != expected.size()) return std::numeric_limits<double>::infinity();
  Vector difference(actual.size());
  std::ranges::transform(actual, expected, difference.begin(), std::minus());
  return std::sqrt(dot(difference, difference) / std::max(dot(expected, expected), 1e-300));
}

}  // namespace expertly::reference
