// The slow float64 reference that judges every backend. It shares no arithmetic with them.
#pragma once

#include <span>
#include <vector>

#include "ops/attention_op.h"
#include "ops/ops.h"
#include "ops/sample_op.h"

namespace expertly::reference {

using Vector = std::vector<double>;

struct Matrix {
  int rows = 0, cols = 0;
  Vector values;
  Vector bias;  // empty for none
};

// One expert's matrices: gate and up, or a single one.
using Parts = std::vector<Matrix>;

double activate(const Activation& activation, double gate, double up);

// With `fp8`, the input is first rounded as the GPU rounds it for FP8 weights.
Vector linear(const Parts& parts, const Activation& activation, Vector x, bool fp8 = false, double scale = 1);

struct Choice {
  std::vector<int> ids;
  Vector weights;
};
Choice route(const Routing& rule, Vector logits, const Vector& correction);

Vector rms_norm(Vector x, const Vector& weight, double eps);
Vector rotate(Vector x, const Vector& frequencies, int position, bool interleaved, double amplitude);
Vector attend(const Vector& query, const std::vector<Vector>& keys, const std::vector<Vector>& values,
              double scale, double sink);

// For each channel, the average of the values by the softmax of their gates.
Vector pool(const std::vector<Vector>& values, const std::vector<Vector>& gates);

// An indexer's choice, rising. There is a query for each weight, side by side.
std::vector<int> best_keys(const Vector& queries, const Vector& weights, std::span<const Vector> keys,
                           int budget);

// The probability of drawing each token.
Vector sampling_distribution(const Vector& logits, const SampleRule& rule);

double relative_error(const Vector& actual, const Vector& expected);

}  // namespace expertly::reference
