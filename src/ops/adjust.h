// Logit bias, penalties and masks. They write a copy of the row, because log-probabilities are the model's.
#pragma once

#include <atomic>

#include "ops/attention_op.h"
#include "ops/formulas.h"
#include "ops/sample_op.h"

namespace expertly {

constexpr int kAdjustmentTokens = 8192;  // in one team's part of a row

EX_HD int adjustment_parts(const SampleOp& op) {
  return op.adjusted ? ceil_div(op.vocab, kAdjustmentTokens) : 0;
}

// Leaves in counts[i] twice the times that token first + i is in the output, plus one if it is in the prompt.
// Counting afresh at each step needs no state, so the host need not know the last token.
template <class Team>
EX_HD void count_tokens(Team team, const SampleOp& op, const SampleRule& rule, int first, uint32_t* counts) {
  const int* pages = op.words + rule.adjustment.pages;
  for (int position = team.rank(); position < rule.position; position += team.size()) {
    const int i = op.history[pages[position / kPageTokens] * kPageTokens + position % kPageTokens] - first;
    if (i < 0 || i >= kAdjustmentTokens) continue;
    const bool in_prompt = position < rule.adjustment.prompt_tokens;
#ifdef __CUDA_ARCH__
    in_prompt ? atomicOr(counts + i, 1U) : atomicAdd(counts + i, 2U);
#else
    in_prompt ? std::atomic_ref(counts[i]) |= 1U : std::atomic_ref(counts[i]) += 2U;
#endif
  }
}

// `counts` is the team's own, with room for kAdjustmentTokens.
template <class Team>
EX_HD void adjust_logits(Team team, const SampleOp& op, int64_t row, int part, uint32_t* counts) {
  const SampleRule rule = op.rules[row];
  const Adjustment& change = rule.adjustment;
  if (!change.active()) return;
  const int first = part * kAdjustmentTokens;
  const int size = min(op.vocab - first, kAdjustmentTokens);
  float* adjusted = op.adjusted + row * op.vocab + first;
  for (int i = team.rank(); i < size; i += team.size()) {
    adjusted[i] = op.logits[row * op.vocab + first + i];
    counts[i] = 0;
  }
  team.sync();
  for (int bias = team.rank(); bias < change.bias_count; bias += team.size()) {
    const int* pair = op.words + change.biases + 2 * bias;
    if (pair[0] >= first && pair[0] < first + size) adjusted[pair[0] - first] += bits_as<float>(pair[1]);
  }
  if (change.penalizes()) count_tokens(team, op, rule, first, counts);
  team.sync();
  for (int i = team.rank(); i < size; i += team.size()) {
    if (change.mask >= 0 && (op.words[change.mask + (first + i) / 32] >> i % 32 & 1) == 0) {
      adjusted[i] = -INFINITY;
    } else if (counts[i] > 0) {
      const float logit = adjusted[i];
      const uint32_t times = counts[i] / 2;
      adjusted[i] = (logit > 0 ? logit / change.repetition : logit * change.repetition) -
                    (times > 0 ? change.presence + change.frequency * static_cast<float>(times) : 0);
    }
  }
}

}  // namespace expertly
