// Sampling, in two phases. Many small teams each survey one slice of a row, and then one crew of teams
// finishes the row from the surveys, reading again only the slices that matter. On a GPU a team is a warp
// (kLanes is 32) and a crew is a block. The order of every sum depends on the vocabulary alone.
#pragma once

#include <cfloat>

#include "ops/formulas.h"
#include "ops/sample_op.h"

namespace expertly {

// The inverse of sort_key.
EX_HD float value_of_key(uint32_t key) { return bits_as<float>(key >> 31 ? key & 0x7FFFFFFFU : ~key); }
EX_HD float value_of(uint64_t candidate) { return value_of_key(static_cast<uint32_t>(candidate >> 32)); }

// One slice of a row, spread over a team's registers.
template <class Team, int kLanes>
class SliceLogits {
 public:
  EX_HD SliceLogits(const float* row, int vocab, int slice) : first_(slice * Slice::kTokens + Team::rank()) {
    EX_UNROLL for (int i = 0; i < kEach; ++i) logits_[i] = token(i) < vocab ? row[token(i)] : -INFINITY;
  }

  // With no mass yet.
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

  // Of the logits that reach the floor. A NaN or +infinity makes it NaN.
  EX_HD float mass(float top, float coldness, float floor = -INFINITY) const {
    constexpr int kRun = 32;  // a single thread's sum would lose its smallest terms without this step
    const float origin = max(top, -FLT_MAX);
    float total = 0;
    EX_UNROLL for (int first = 0; first < kEach; first += kRun) {
      float sum = 0;
      EX_UNROLL for (int i = first; i < first + kRun; ++i) {
        sum += logits_[i] < floor ? 0 : expf((logits_[i] - origin) * coldness);
      }
      total += sum;
    }
    return Team::sum(total);
  }

  // This member's share.
  EX_HD int count(float floor) const {
    int count = 0;
    EX_UNROLL for (int i = 0; i < kEach; ++i) count += logits_[i] >= floor;
    return count;
  }

 private:
  static constexpr int kEach = Slice::kTokens / kLanes;

  EX_HD int token(int i) const { return first_ + i * kLanes; }

  int first_;
  float logits_[kEach];
};

// The inverse of the temperature.
EX_HD float coldness_of(const SampleRule& rule) {
  return rule.temperature > 0 ? min(1 / rule.temperature, FLT_MAX) : 1;
}

// Surveys the slice twice over: as the model gave it, and as it is drawn from.
template <class Team, int kLanes>
EX_HD void survey_slice(const SampleOp& op, int64_t row, int index) {
  const SampleRule& rule = op.rules[row];
  const float coldness = coldness_of(rule);
  const bool adjusted = rule.adjustment.active();
  SliceLogits<Team, kLanes> logits(op.logits + row * op.vocab, op.vocab, index);
  Slice own = logits.peak();
  own.mass = logits.mass(own.top, 1);
  Slice drawn = own;
  if (adjusted) {
    logits = {op.adjusted + row * op.vocab, op.vocab, index};
    drawn = logits.peak();
  }
  if (adjusted || coldness != 1) drawn.mass = logits.mass(drawn.top, coldness);
  if (Team::rank() != 0) return;
  op.slices[2 * row * slices_of(op.vocab) + index] = own;
  op.slices[(2 * row + 1) * slices_of(op.vocab) + index] = drawn;
}

template <class Crew, class Team, int kLanes>
class RowSampler {
 public:
  EX_HD RowSampler(const SampleOp& op, int64_t row)
      : op_(op),
        rule_(op.rules[row]),
        row_(row),
        slices_(slices_of(op.vocab)),
        own_(op.slices + 2 * row * slices_),
        drawn_(own_ + slices_),
        logits_((rule_.adjustment.active() ? op.adjusted : op.logits) + row * op.vocab),
        coldness_(coldness_of(rule_)) {}

  EX_HD void run() {
    const float* model = op_.logits + row_ * op_.vocab;
    const uint64_t own_best = best_of<Crew>(own_);
    const float own_top = value_of(own_best);
    const float log_total = logf(total_mass(own_, own_top, 1));
    const auto scored = [&](int token) { return Sample{token, model[token] - own_top - log_total}; };

    const uint64_t best = rule_.adjustment.active() ? best_of<Crew>(drawn_) : own_best;
    top_ = value_of(best);
    Sample sample{0, is_finite(log_total) ? -INFINITY : NAN};
    if (is_finite(log_total) && is_finite(top_))
      sample = scored(rule_.given >= 0 ? rule_.given : rule_.temperature > 0 ? draw() : index_of(best));
    if (Crew::rank() == 0) {
      op_.samples[rule_.place] = sample;
      op_.tokens[row_] = sample.token;
    }

    // The first team lists the likeliest, replacing each by the next best of its slice.
    if (Crew::rank() >= kLanes || !is_finite(log_total)) return;
    for (int i = 0; i < rule_.likeliest; ++i) {
      const uint64_t taken = best_of<Team>(own_);
      const int slice = index_of(taken) / Slice::kTokens;
      const uint64_t next = Logits(model, op_.vocab, slice).best_after(taken);
      if (Team::rank() == 0) {
        op_.likeliest[int64_t{rule_.place} * SampleOp::kMaxLikeliest + i] = scored(index_of(taken));
        own_[slice].best = next;
      }
      Team::sync();
    }
  }

 private:
  using Logits = SliceLogits<Team, kLanes>;

  template <class Group>
  EX_HD uint64_t best_of(const Slice* slices) const {
    uint64_t best = 0;
    for (int s = Group::rank(); s < slices_; s += Group::size()) best = max(best, slices[s].best);
    return Group::max(best);
  }

  EX_HD float total_mass(const Slice* slices, float top, float coldness) const {
    float total = 0;
    for (int s = Crew::rank(); s < slices_; s += Crew::size())
      total += slices[s].mass * expf((slices[s].top - top) * coldness);
    return Crew::sum(total);
  }

  // Leaves in each slice the mass of the logits that reach the floor, and returns the row's.
  EX_HD float weigh(float floor) {
    Crew::sync();
    for (int s = Crew::rank() / kLanes; s < slices_; s += Crew::size() / kLanes) {
      const float top = drawn_[s].top;
      const float mass = top < floor ? 0 : Logits(logits_, op_.vocab, s).mass(top, coldness_, floor);
      if (Team::rank() == 0) drawn_[s].mass = mass;
    }
    Crew::sync();
    return total_mass(drawn_, top_, coldness_);
  }

  EX_HD int count(float floor) const {
    int count = 0;
    for (int s = Crew::rank() / kLanes; s < slices_; s += Crew::size() / kLanes) {
      if (drawn_[s].top >= floor) count += Logits(logits_, op_.vocab, s).count(floor);
    }
    return Crew::sum(count);
  }

  // A floor that just the k greatest logits reach, by bisection. The k-th greatest of the slices' tops is
  // a close lower bound, above which few slices need reading.
  EX_HD float top_k_floor(int k) const {
    float bound = -INFINITY;
    for (int s = Crew::rank(); s < slices_; s += Crew::size()) {
      int reaching = 0;
      for (int other = 0; other < slices_; ++other) reaching += drawn_[other].top >= drawn_[s].top;
      if (reaching >= k) bound = max(bound, drawn_[s].top);
    }
    uint32_t low = sort_key(Crew::max(bound));
    for (uint32_t high = sort_key(top_) + 1; high - low > 1;) {
      const uint32_t middle = low + (high - low) / 2;
      const int reaching = count(value_of_key(middle));
      (reaching >= k ? low : high) = middle;
      if (reaching == k) break;
    }
    return value_of_key(low);
  }

  // The greatest log-weight plus Gumbel noise is a draw in proportion to the weights.
  EX_HD static uint64_t with_noise(float log_weight, uint64_t stream, int index) {
    // Small values of `uniform` decide the winner, and a float holds those finely.
    const float uniform = (static_cast<float>(mix_bits(stream + index) >> 24) + 0.5F) * 0x1p-40F;
    return candidate(sort_key(log_weight - logf(-log1pf(-min(uniform, 0x1.fffffep-1F)))), index);
  }

  // Draws a slice by its mass, and then one of its tokens.
  EX_HD int draw_above(float floor, uint64_t stream) const {
    uint64_t best = 0;
    for (int s = Crew::rank(); s < slices_; s += Crew::size()) {
      const float log_weight = logf(drawn_[s].mass) + (drawn_[s].top - top_) * coldness_;
      best = max(best, with_noise(log_weight, stream + op_.vocab, s));
    }
    const int slice = index_of(Crew::max(best));
    const int end = min((slice + 1) * Slice::kTokens, op_.vocab);
    best = 0;
    for (int token = slice * Slice::kTokens + Crew::rank(); token < end; token += Crew::size()) {
      if (logits_[token] < floor) continue;
      best = max(best, with_noise((logits_[token] - drawn_[slice].top) * coldness_, stream, token));
    }
    return index_of(Crew::max(best));
  }

  // Top-p is by rejection: a token is in the nucleus if those above it weigh less than p. If it is not, the
  // nucleus lies among them, and the next round draws from those. The noise depends only on the seed, the
  // position and the round, so a request's draws are its own.
  EX_HD int draw() {
    const bool cut = rule_.top_k > 0 && rule_.top_k < op_.vocab;
    float floor = cut ? top_k_floor(rule_.top_k) : -INFINITY;
    const float nucleus = rule_.top_p * (cut ? weigh(floor) : total_mass(drawn_, top_, coldness_));
    if (rule_.min_p > 0) {
      floor = max(floor, top_ + rule_.temperature * logf(rule_.min_p));
      weigh(floor);
    }
    for (uint64_t round = mix_bits(rule_.seed) + (static_cast<uint64_t>(rule_.position) << 32);; ++round) {
      const int token = draw_above(floor, mix_bits(round));
      if (rule_.top_p >= 1 || logits_[token] == top_) return token;
      floor = value_of_key(sort_key(logits_[token]) + 1);
      if (weigh(floor) < nucleus) return token;
    }
  }

  const SampleOp& op_;
  const SampleRule& rule_;
  int64_t row_;
  int slices_;
  Slice* own_;    // of the model's logits
  Slice* drawn_;  // of logits_, at the rule's temperature
  const float* logits_;
  float coldness_;
  float top_ = 0;
};

}  // namespace expertly
