// The operations of streams_op.h, for a team of any size.
#pragma once

#include "ops/formulas.h"
#include "ops/run.h"
#include "ops/streams_op.h"

namespace expertly {

// Adds up one output of a product that was cut into runs of columns.
EX_HD float sum_of_parts(const float* products, int64_t token, int stride, int row) {
  float sum = 0;
  EX_UNROLL for (int part = 0; part < Streams::kParts; ++part) sum +=
      products[(token * Streams::kParts + part) * stride + row];
  return sum;
}

inline int members(const MixStreamsOp& op) { return op.streams.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const MixStreamsOp& op, int64_t token) {
  constexpr int kCount = Streams::kCount;
  const Streams& streams = op.streams;
  const bf16* y = op.y.row(token, streams.width);
  const StreamWeights weights = op.y.token_ids ? StreamWeights{{1, 1, 1, 1}} : op.weights[token];
  Run squares;
  for_own_runs(team, streams.width, [&](int col) {
    Run before[kCount];
    EX_UNROLL for (int i = 0; i < kCount; ++i) {
      if (!op.y.token_ids) before[i] = Run::load(streams.data + streams.start(token, i) + col);
    }
    const Run added = Run::load(y + col) * op.y.scale;
    EX_UNROLL for (int j = 0; j < kCount; ++j) {
      Run after = added * weights.output[j];
      EX_UNROLL for (int i = 0; i < kCount; ++i) after.add(before[i], weights.mixing[i][j]);
      after.store(streams.data + streams.start(token, j) + col);
      after.store(op.rounded + streams.start(token, j) + col);
      squares.add(after, after);
    }
  });
  const float total = squares.sum(team);
  if (team.rank() == 0) op.weights[token].squares = total;
}

// One value of a CollapseStreamsOp's m.
EX_HD float mixing_logit(const CollapseStreamsOp& op, int64_t token, int row) {
  const float product = sum_of_parts(op.products, token, 2 * op.rows, 2 * row) +
                        sum_of_parts(op.products, token, 2 * op.rows, 2 * row + 1);
  const float normed = product * inverse_rms(op.weights[token].squares, Streams::kCount * op.width, op.eps);
  return fmaf(normed, op.scale[min(row / Streams::kCount, 2)], op.base[row]);
}

// Sinkhorn's iteration takes the mixing close to a matrix whose rows and columns all sum to 1.
EX_HD void weigh_streams(const CollapseStreamsOp& op, int64_t token) {
  constexpr int kCount = Streams::kCount;
  StreamWeights& weights = op.weights[token];
  float mixing[kCount][kCount];
  const auto normalize = [&](bool by_rows, float floor) {
    EX_UNROLL for (int i = 0; i < kCount; ++i) {
      const auto at = [&](int j) -> float& { return by_rows ? mixing[i][j] : mixing[j][i]; };
      const float inverse = 1 / ((at(0) + at(1)) + (at(2) + at(3)) + floor);
      EX_UNROLL for (int j = 0; j < kCount; ++j) at(j) *= inverse;
    }
  };
  EX_UNROLL for (int i = 0; i < kCount; ++i) {
    float top = -INFINITY;
    EX_UNROLL for (int j = 0; j < kCount; ++j) {
      mixing[i][j] = mixing_logit(op, token, (2 + i) * kCount + j);
      top = max(top, mixing[i][j]);
    }
    EX_UNROLL for (float& value : mixing[i]) value = expf(value - top);
    weights.output[i] = 2 * quick_sigmoid(mixing_logit(op, token, kCount + i));
  }
  normalize(true, 0);
  EX_UNROLL for (int i = 0; i < kCount * kCount; ++i) mixing[i / kCount][i % kCount] += op.floor;
  for (int round = 0; round < op.sinkhorn_rounds; ++round) {
    if (round > 0) normalize(true, op.floor);
    normalize(false, op.floor);
  }
  EX_UNROLL for (int i = 0; i < kCount * kCount; ++i) {
    weights.mixing[i / kCount][i % kCount] = mixing[i / kCount][i % kCount];
  }
}

inline int members(const CollapseStreamsOp& op) { return op.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const CollapseStreamsOp& op, int64_t task) {
  constexpr int kCount = Streams::kCount, kEach = CollapseStreamsOp::kTokensEach;
  if (task < op.weighing_tasks()) {
    const int64_t end = min<int64_t>((task + 1) * kEach, op.tokens);
    for (int64_t token = task * kEach + team.rank(); token < end; token += team.size())
      weigh_streams(op, token);
    return;
  }
  const int64_t token = task - op.weighing_tasks();
  float shares[kCount];
  EX_UNROLL for (int i = 0; i < kCount; ++i) {
    shares[i] = op.products ? quick_sigmoid(mixing_logit(op, token, i)) + op.floor : 1.0F / kCount;
  }
  const auto mixed = [&](int col) {
    Run sum;
    EX_UNROLL for (int i = 0; i < kCount; ++i) {
      sum.add(Run::load(op.rounded + (token * kCount + i) * op.width + col), shares[i]);
    }
    return sum;
  };
  const float factor = inverse_rms(sum_of_squares(team, op.width, mixed), op.width, op.eps);
  for_own_runs(team, op.width, [&](int col) {
    (mixed(col) * factor * Run::load(op.gain + col)).store(op.x + token * op.width + col);
  });
}

inline int members(const InjectStreamsOp& op) { return op.streams.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const InjectStreamsOp& op, int64_t task) {
  const int64_t token = task / Streams::kCount;
  const int index = static_cast<int>(task % Streams::kCount), width = op.streams.width;
  float* stream = op.streams.data + task * width;
  const float squares = sum_of_squares(team, width, [&](int col) {
    Run run = op.y.token_ids ? Run{} : Run::load(stream + col);
    if (!op.y.rows) return run;
    const float weight = op.y.token_ids ? 1 : op.weights[token].output[index];
    run.add(Run::load(op.y.row(token, width) + col), op.y.scale * weight);
    run.store(stream + col);
    return run;
  });
  const float factor = inverse_rms(squares, width, op.eps);
  for_own_runs(team, width, [&](int col) {
    (Run::load(stream + col) * factor * Run::load(op.gain + index * width + col))
        .store(op.normed + task * width + col);
  });
}

inline int members(const ActivateLowRankOp& op) { return op.rank + Streams::kCount; }

template <class Team>
EX_HD void run_task(Team team, const ActivateLowRankOp& op, int64_t token) {
  for (int row = team.rank(); row < op.rank + (op.weights ? Streams::kCount : 0); row += team.size()) {
    const float mean = sum_of_parts(op.products, token, op.stride, row) / Streams::kCount;
    if (row < op.rank) {
      op.y[token * op.rank + row] = bf16(mean * quick_sigmoid(mean));
    } else {
      op.weights[token].output[row - op.rank] = 2 * quick_sigmoid(mean);
    }
  }
}

inline int members(const GateStreamsOp& op) { return op.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const GateStreamsOp& op, int64_t token) {
  for_own_runs(team, op.width, [&](int col) {
    Run sum;
    EX_UNROLL for (int stream = 0; stream < Streams::kCount; ++stream) {
      const int64_t at = (token * Streams::kCount + stream) * op.width + col;
      const Run gates = Run::load(op.gates + at);
      sum.add(Run::of([&](int i) { return quick_sigmoid(gates.at[i]); }), Run::load(op.normed + at));
    }
    (sum * (1.0F / Streams::kCount)).store(op.x + token * op.width + col);
  });
}

}  // namespace expertly
