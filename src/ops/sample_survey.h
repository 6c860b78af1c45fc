// Sampling's first phase, its only pass over all the logits: each team finds one slice's softmax state.
#pragma once

#include "ops/formulas.h"
#include "ops/sample_op.h"

namespace expertly {

// The inverse of sort_key.
EX_HD float value_of_key(uint32_t key) { return bits_as<float>(key >> 31 ? key & 0x7FFFFFFFU : ~key); }
EX_HD float value_of(uint64_t candidate) { return value_of_key(static_cast<uint32_t>(candidate >> 32)); }

EX_HD float inverse_temperature_of(const SampleRule& rule) {
  return rule.temperature > 0 ? min(1 / rule.temperature, FLT_MAX) : 1;
}

// One slice of a row, spread over a team's registers.
template <class Team, int kLanes>
class SliceLogits {
 public:
  EX_HD SliceLogits(const float* row, int vocab, int slice) : first_(slice * Slice::kTokens + Team::rank()) {
    EX_UNROLL for (int i = 0; i < kEach; ++i) logits_[i] = token(i) < vocab ? row[token(i)] : -INFINITY;
  }

  // Leaves Slice::sum_exp to the caller.
  EX_HD Slice peak() const {
    float top = -INFINITY;
    int at = 0;
    EX_UNROLL for (int i = 0; i < kEach; ++i) {
      at = logits_[i] > top ? i : at;
      top = max(top, logits_[i]);
    }
    const uint64_t best = Team::max(candidate(sort_key(top), token(at)));
    return {best, value_of(best), 0};
  }

  EX_HD uint64_t best_after(uint64_t taken) const {
    uint64_t best = 0;
    EX_UNROLL for (int i = 0; i < kEach; ++i) {
      const uint64_t own = candidate(sort_key(logits_[i]), token(i));
      if (own < taken) best = max(best, own);
    }
    return Team::max(best);
  }

  // Over the logits that reach the floor. A NaN or +infinity makes it NaN.
  EX_HD float sum_exp(float top, float inverse_temperature, float floor = -INFINITY) const {
    constexpr int kRun = 32;  // a single thread's sum would lose its smallest terms without this step
    const float origin = max(top, -FLT_MAX);
    float total = 0;
    EX_UNROLL for (int first = 0; first < kEach; first += kRun) {
      float sum = 0;
      EX_UNROLL for (int i = first; i < first + kRun; ++i) {
        sum += logits_[i] < floor ? 0 : expf((logits_[i] - origin) * inverse_temperature);
      }
      total += sum;
    }
    return Team::sum(total);
  }

  // Calls visit(logit, token) for this thread's share of the slice.
  template <class Visit>
  EX_HD void for_each(const Visit& visit) const {
    EX_UNROLL for (int i = 0; i < kEach; ++i) visit(logits_[i], token(i));
  }

 private:
  static constexpr int kEach = Slice::kTokens / kLanes;

  EX_HD int token(int i) const { return first_ + i * kLanes; }

  int first_;
  float logits_[kEach];
};

// Writes two states: that of the model's logits, and that of the adjusted logits at the temperature.
template <class Team, int kLanes>
EX_HD void survey_slice(const SampleOp& op, int64_t row, int index) {
  const SampleRule& rule = op.rules[row];
  const float inverse_temperature = inverse_temperature_of(rule);
  const bool adjusted = rule.adjustment.active();
  SliceLogits<Team, kLanes> logits(op.logits + row * op.vocab, op.vocab, index);
  Slice raw = logits.peak();
  raw.sum_exp = logits.sum_exp(raw.top, 1);
  Slice tempered = raw;
  if (adjusted) {
    logits = {op.adjusted + row * op.vocab, op.vocab, index};
    tempered = logits.peak();
  }
  if (adjusted || inverse_temperature != 1)
    tempered.sum_exp = logits.sum_exp(tempered.top, inverse_temperature);
  if (Team::rank() != 0) return;
  op.slices[2 * row * slices_of(op.vocab) + index] = raw;
  op.slices[(2 * row + 1) * slices_of(op.vocab) + index] = tempered;
}

}  // namespace expertly
