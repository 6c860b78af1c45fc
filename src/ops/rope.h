// One head of a RopeOp, for a team of any size.
#pragma once

#include "ops/attention_op.h"

namespace expertly {

struct Rotation {
  float cos, sin;
};

// The angle is rounded to float32, as the models were trained; only its reduction is wider.
EX_HD Rotation rotation(const Rope& rope, int position, int pair) {
  constexpr double kTurn = 6.283185307179586;
  const double whole = static_cast<float>(position) * rope.frequencies[pair];
  const auto angle = static_cast<float>(fma(rint(whole * (1 / kTurn)), -kTurn, whole));
#ifdef __CUDA_ARCH__
  return {rope.amplitude * __cosf(angle), rope.amplitude * __sinf(angle)};
#else
  return {rope.amplitude * cosf(angle), rope.amplitude * sinf(angle)};
#endif
}

EX_HD int rope_heads(const RopeOp& op) { return op.query.heads + op.key.heads + op.value.heads; }

// `index` counts through the query's heads, then the key's, then the value's.
template <class Team>
EX_HD void rope_head(Team team, const RopeOp& op, int64_t token, int index) {
  const int past_query = index - op.query.heads;
  const int past_key = past_query - op.key.heads;
  const RopeOp::Part& part = past_query < 0 ? op.query : past_key < 0 ? op.key : op.value;
  const int head = past_query < 0 ? index : past_key < 0 ? past_query : past_key;
  const bf16* x = part.x + token * part.x_stride + int64_t{head} * part.head_step;
  bf16* y = past_query < 0 ? op.queries + (token * op.query.heads + head) * op.query_width
                           : op.entry(token, op.batch.cache_slots[token], head);
  y += part.column;

  float inverse_rms = 1;
  if (part.norm) {
    float squares = 0;
    for (int i = team.rank(); i < part.width; i += team.size()) {
      squares = fmaf(static_cast<float>(x[i]), static_cast<float>(x[i]), squares);
    }
    inverse_rms = 1 / sqrtf(team.sum(squares) / static_cast<float>(part.width) + op.eps);
  }
  const auto element = [&](int i) {
    const float value = static_cast<float>(x[i]) * (part.norm ? inverse_rms * part.norm[i] : 1);
    return max(min(value, op.clip), -op.clip);
  };

  const int pairs = part.rotate ? op.rope.width / 2 : 0;
  for (int pair = team.rank(); pair < pairs; pair += team.size()) {
    const int first = op.rope.interleaved ? 2 * pair : pair;
    const int second = first + (op.rope.interleaved ? 1 : pairs);
    const Rotation turn = rotation(op.rope, op.batch.positions[token], pair);
    const float a = element(first);
    const float b = element(second);
    y[first] = bf16(a * turn.cos - b * turn.sin);
    y[second] = bf16(b * turn.cos + a * turn.sin);
  }
  for (int i = 2 * pairs + team.rank(); i < part.width; i += team.size()) y[i] = bf16(element(i));
}

}  // namespace expertly
