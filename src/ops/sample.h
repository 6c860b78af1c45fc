// Sampling, in two phases. Many small teams each survey one slice of a row, and then one crew of teams
// finishes the row from the surveys, reading again only the slices that matter. On a GPU a team is a warp
// (kLanes is 32) and a crew is a block. The order of every sum depends on the vocabulary alone.
#pragma once

#include "ops/sample_row.h"

namespace expertly {

// The second phase: draws one row's token, and scores it. What is reported never changes what is drawn.
template <class Crew, class Team, int kLanes>
class RowSampler {
 public:
  // `bins` is the crew's own, with room for kNucleusBins.
  EX_HD RowSampler(const SampleOp& op, int64_t row, uint32_t* bins)
      : op_(op),
        rule_(op.rules[row]),
        row_(row),
        bins_(bins),
        tempered_{(rule_.adjustment.active() ? op.adjusted : op.logits) + row * op.vocab, op.vocab,
                  op.slices + (2 * row + 1) * slices_of(op.vocab), inverse_temperature_of(rule_)} {}

  EX_HD void run() {
    const SampleReport& report = rule_.report;
    const uint64_t raw_best = raw_row(0).best();
    Support scored{-FLT_MAX, raw_row(value_of(raw_best)).sum_exp()};
    const uint64_t best = rule_.adjustment.active() ? tempered_.best() : raw_best;
    tempered_.top = value_of(best);
    if (!is_finite(logf(scored.sum_exp))) return write({0, NAN});
    if (!is_finite(tempered_.top)) return write({0, -INFINITY});

    if (report.tempered) scored = {lowest_candidate(), tempered_.sum_exp()};
    int token = rule_.given >= 0 ? rule_.given : index_of(best);
    if (rule_.given < 0 && rule_.temperature > 0) {
      const Cuts cuts = cut();
      token = draw(cuts);
      if (report.truncated || report.with_candidates) {
        const Support kept = candidates(cuts, token);
        if (report.truncated) scored = kept;
        if (report.with_candidates) tempered_.write_bitmap(kept.floor, report.candidates());
      }
    }
    score(report.tempered ? tempered_ : raw_row(value_of(raw_best)), scored, token);
  }

 private:
  using Row = SurveyedRow<Crew, Team, kLanes>;

  struct Cuts {
    Support kept;   // by top-k and min-p
    float nucleus;  // the weight that top-p keeps
  };

  EX_HD Row raw_row(float top) const {
    return {op_.logits + row_ * op_.vocab, op_.vocab, op_.slices + 2 * row_ * slices_of(op_.vocab), 1, top};
  }

  // A floor that leaves out masked tokens, and last resorts unless there is nothing else.
  EX_HD float lowest_candidate() const { return min(tempered_.top, Adjustment::kLastResort / 2); }

  EX_HD Cuts cut() const {
    const bool by_top_k = rule_.top_k > 0 && rule_.top_k < op_.vocab;
    Support kept{by_top_k ? tempered_.top_k_floor(rule_.top_k) : -INFINITY, 0};
    kept.sum_exp = by_top_k ? tempered_.truncate(kept.floor) : tempered_.sum_exp();
    const float nucleus = rule_.top_p * kept.sum_exp;
    if (rule_.min_p > 0) {
      kept.floor = max(kept.floor, tempered_.top + rule_.temperature * logf(rule_.min_p));
      kept.sum_exp = tempered_.truncate(kept.floor);
    }
    return {kept, nucleus};
  }

  // The greatest log-weight plus Gumbel noise is a draw in proportion to the weights.
  EX_HD static uint64_t with_noise(float log_weight, uint64_t stream, int index) {
    // Small values of `uniform` decide the winner, and a float holds those finely.
    const float uniform = (static_cast<float>(mix_bits(stream + index) >> 24) + 0.5F) * 0x1p-40F;
    return candidate(sort_key(log_weight - logf(-log1pf(-min(uniform, 0x1.fffffep-1F)))), index);
  }

  // Draws a slice by its weight, and then one of its tokens.
  EX_HD int draw_above(float floor, uint64_t stream) const {
    const auto& [logits, vocab, slices, inverse_temperature, top] = tempered_;
    uint64_t best = 0;
    for (int s = Crew::rank(); s < slices_of(vocab); s += Crew::size()) {
      const float log_weight = logf(slices[s].sum_exp) + (slices[s].top - top) * inverse_temperature;
      best = max(best, with_noise(log_weight, stream + vocab, s));
    }
    const int slice = index_of(Crew::max(best));
    const int end = min((slice + 1) * Slice::kTokens, vocab);
    best = 0;
    for (int token = slice * Slice::kTokens + Crew::rank(); token < end; token += Crew::size()) {
      if (logits[token] < floor) continue;
      const float log_weight = (logits[token] - slices[slice].top) * inverse_temperature;
      best = max(best, with_noise(log_weight, stream, token));
    }
    return index_of(Crew::max(best));
  }

  // Top-p is by rejection: a token is in the nucleus if those above it weigh less than p. If it is not, the
  // nucleus lies among them, and the next round draws from those. The noise depends only on the seed, the
  // position and the round, so a request's draws are its own.
  EX_HD int draw(const Cuts& cuts) const {
    float floor = cuts.kept.floor;
    for (uint64_t round = mix_bits(rule_.seed) + (static_cast<uint64_t>(rule_.position) << 32);; ++round) {
      const int token = draw_above(floor, mix_bits(round));
      if (rule_.top_p >= 1 || tempered_.logits[token] == tempered_.top) return token;
      floor = value_of_key(sort_key(tempered_.logits[token]) + 1);
      if (tempered_.truncate(floor) < cuts.nucleus) return token;
    }
  }

  // All that the token was drawn from. Rejection never finds the nucleus's edge, so this looks for it.
  EX_HD Support candidates(const Cuts& cuts, int token) const {
    const Support kept{max(cuts.kept.floor, lowest_candidate()), cuts.kept.sum_exp};
    if (rule_.top_p >= 1 || cuts.nucleus >= kept.sum_exp) return kept;
    const Support nucleus = tempered_.nucleus(kept, cuts.nucleus, bins_);
    // The draw rounds its sums in another way, and may have taken a token just past the edge.
    const float logit = tempered_.logits[token];
    return logit >= nucleus.floor ? nucleus : Support{logit, tempered_.truncate(logit)};
  }

  EX_HD void score(const Row row, Support support, int token) const {
    const SampleReport& report = rule_.report;
    const float log_sum = logf(support.sum_exp);
    const auto scored = [&](int id) {
      const float logit = row.logits[id];
      // A tiny temperature can overflow the product, and -infinity would mean that the token is barred.
      const float logprob = max(fmaf(logit - row.top, row.inverse_temperature, -log_sum), -FLT_MAX);
      return Sample{id, logit < support.floor ? -INFINITY : logprob};
    };
    write(scored(token));
    if (report.with_rank) {
      const int rank = row.rank_of(token);
      if (Crew::rank() == 0) *report.rank() = rank;
    }
    if (Crew::rank() >= kLanes) return;
    for (int i = 0; i < report.top_count; ++i) {
      const Sample next = scored(row.pop_best());
      if (Team::rank() == 0) report.top_logprobs()[i] = next;
      if (next.logprob == -INFINITY) return;
    }
  }

  EX_HD void write(Sample sample) const {
    if (Crew::rank() != 0) return;
    op_.samples[rule_.place] = sample;
    op_.tokens[row_] = sample.token;
  }

  const SampleOp& op_;
  const SampleRule& rule_;
  int64_t row_;
  uint32_t* bins_;
  Row tempered_;  // the adjusted logits at the rule's temperature, which the token is drawn from
};

}  // namespace expertly
