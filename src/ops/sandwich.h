// The operations of sandwich_op.h, for a team of any size.
#pragma once

#include "ops/run.h"
#include "ops/sandwich_op.h"

namespace expertly {

inline int members(const SandwichOp& op) { return op.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const SandwichOp& op, int64_t token) {
  const bf16* y = op.y.row(token, op.width);
  float* stream = op.stream + token * op.width;
  const float y_factor = op.y_gain ? inverse_rms(team, y, op.width, op.eps) : op.y.scale;
  const float squares = sum_of_squares(team, op.width, [&](int col) {
    Run run = op.y.token_ids ? Run{} : Run::load(stream + col);
    run.add(op.y_gain ? Run::load(y + col) * Run::load(op.y_gain + col) : Run::load(y + col), y_factor);
    if (op.scalar) run = run * *op.scalar;
    run.store(stream + col);
    return run;
  });
  const float factor = inverse_rms(squares, op.width, op.eps);
  for_own_runs(team, op.width, [&](int col) {
    const Run normed = Run::load(stream + col) * factor;
    EX_UNROLL for (const SandwichOp::Output& output : op.outputs) {
      if (output.x)
        (normed * Run::load(output.gain + col) * output.factor).store(output.x + token * op.width + col);
    }
  });
}

inline int members(const JoinBranchesOp& op) { return op.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const JoinBranchesOp& op, int64_t token) {
  bf16* y = op.y + token * op.width;
  const bf16* other = op.other + token * op.width;
  const float y_factor = inverse_rms(team, y, op.width, op.eps);
  const float other_factor = inverse_rms(team, other, op.width, op.eps);
  for_own_runs(team, op.width, [&](int col) {
    Run sum = Run::load(y + col) * y_factor * Run::load(op.y_gain + col);
    sum.add(Run::load(other + col) * other_factor, Run::load(op.other_gain + col));
    sum.store(y + col);
  });
}

inline int members(const ScaleChoicesOp& op) { return min(op.pairs, ScaleChoicesOp::kPairsEach); }

template <class Team>
EX_HD void run_task(Team team, const ScaleChoicesOp& op, int64_t task) {
  constexpr int kEach = ScaleChoicesOp::kPairsEach;
  const int64_t end = min<int64_t>((task + 1) * kEach, op.pairs);
  for (int64_t pair = task * kEach + team.rank(); pair < end; pair += team.size())
    op.weights[pair] *= op.scales[op.ids[pair]];
}

inline int members(const CapLogitsOp& /*op*/) { return CapLogitsOp::kEach / 4; }

template <class Team>
EX_HD void run_task(Team team, const CapLogitsOp& op, int64_t task) {
  const int64_t end = min((task + 1) * CapLogitsOp::kEach, op.count);
  for (int64_t i = task * CapLogitsOp::kEach + team.rank(); i < end; i += team.size())
    op.logits[i] = op.cap * tanhf(op.logits[i] / op.cap);
}

inline int members(const AbsorbKeysOp& op) { return op.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const AbsorbKeysOp& op, int64_t task) {
  const int64_t token = task / (op.heads + op.kv_heads);
  const int head = static_cast<int>(task % (op.heads + op.kv_heads)), half = op.width / 2;
  const bool is_query = head < op.heads;
  const bf16* x = op.inputs + token * op.stride +
                  (is_query ? head * op.width : op.key_column + (head - op.heads) * op.width);
  const float factor = inverse_rms(team, x, op.width, op.eps);
  for_own_runs(team, op.width, [&](int col) {
    const Run normed =
        Run::load(x + col) * factor * Run::load((is_query ? op.query_gain : op.key_gain) + col);
    const bool rotates = col % half < op.pairs;
    if (rotates) normed.store(op.rotary + (2 * task + col / half) * op.pairs + col % half);
    if (!is_query) return;
    (rotates ? Run{} : normed * Run::load(op.key_gain + col))
        .store(op.queries + (token * op.heads + head) * (op.width + 2 * op.pairs) + col);
  });
}

}  // namespace expertly
