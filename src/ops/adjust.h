// Logit bias, penalties, bad words and masks. They write a copy of the row, since raw log-probabilities need
// the original.
#pragma once

#include "ops/attention_op.h"
#include "ops/formulas.h"
#include "ops/sample_op.h"

namespace expertly {

constexpr int kAdjustmentTokens = 8192;  // in one team's part of a row

EX_HD int adjustment_parts(const SampleOp& op) {
  return op.adjusted ? ceil_div(op.vocab, kAdjustmentTokens) : 0;
}

// An entry of `counts` describes one token: these two flags, and between them its times in the output.
constexpr uint32_t kInPrompt = 1;
constexpr uint32_t kOnceInOutput = 2;
constexpr uint32_t kEndsBadWord = 1U << 31;

// The history is read afresh at each step. That needs no state, so the host need not know the last token.
EX_HD int token_at(const SampleOp& op, const SampleRule& rule, int position) {
  const int page = op.words[rule.adjustment.pages + position / kPageTokens];
  return op.history[page * kPageTokens + position % kPageTokens];
}

template <class Team>
EX_HD void count_tokens(Team team, const SampleOp& op, const SampleRule& rule, int first, uint32_t* counts) {
  for (int position = team.rank(); position < rule.position; position += team.size()) {
    const int i = token_at(op, rule, position) - first;
    if (i < 0 || i >= kAdjustmentTokens) continue;
    if (position < rule.adjustment.prompt_tokens) {
      atomic_or(counts[i], kInPrompt);
    } else {
      atomic_add(counts[i], kOnceInOutput);
    }
  }
}

// Flags the last token of each bad word whose other tokens end the output.
template <class Team>
EX_HD void flag_bad_words(Team team, const SampleOp& op, const SampleRule& rule, int first,
                          uint32_t* counts) {
  const int* tokens = op.words + rule.adjustment.bad_words;
  for (int last = team.rank(); last < rule.adjustment.bad_word_tokens; last += team.size()) {
    const int i = ~tokens[last] - first;
    if (i < 0 || i >= kAdjustmentTokens) continue;
    bool matches = true;
    for (int back = 1; matches && back <= last && tokens[last - back] >= 0; ++back) {
      const int position = rule.position - back;
      matches =
          position >= rule.adjustment.prompt_tokens && token_at(op, rule, position) == tokens[last - back];
    }
    if (matches) atomic_or(counts[i], kEndsBadWord);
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
  flag_bad_words(team, op, rule, first, counts);
  team.sync();
  const float barred = change.mask >= 0 ? Adjustment::kLastResort : -INFINITY;
  for (int i = team.rank(); i < size; i += team.size()) {
    if (change.mask >= 0 && (op.words[change.mask + (first + i) / 32] >> i % 32 & 1) == 0) {
      adjusted[i] = -INFINITY;
    } else if (counts[i] >= kEndsBadWord || adjusted[i] == -INFINITY) {
      adjusted[i] = barred;
    } else if (counts[i] > 0) {
      const float logit = adjusted[i];
      const uint32_t times = counts[i] / kOnceInOutput;
      adjusted[i] = (logit > 0 ? logit / change.repetition : logit * change.repetition) -
                    (times > 0 ? change.presence + change.frequency * static_cast<float>(times) : 0);
    }
  }
}

}  // namespace expertly
