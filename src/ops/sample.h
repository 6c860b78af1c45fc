// One row's sampling, for a team of any size. Nothing is sorted: top-k and top-p each find a cut-off by
// radix selection. All sums are of integers, so their order does not matter.
#pragma once

#include "ops/formulas.h"

namespace expertly {

struct SampleHistogram {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kBinsPerRun = 32;

  uint64_t bins[kBins];
  uint64_t runs[kBins / kBinsPerRun];
};

template <class Team>
class RowSampler {
 public:
  EX_HD RowSampler(Team team, const SampleOp& op, int64_t row, SampleHistogram& histogram)
      : team_(team),
        logits_(op.logits + row * op.vocab),
        vocab_(op.vocab),
        rule_(op.rules[row]),
        histogram_(histogram) {}

  EX_HD Sample sample() {
    uint64_t best = 0;
    each_token([&](int token, float logit) {
      // A NaN must win, so that the caller hears of it.
      best = greater(best, candidate(logit <= INFINITY ? sort_key(logit) : ~0U, token));
    });
    const int likeliest = index_of(team_.max(best));
    top_ = logits_[likeliest];
    if (!is_finite(top_)) return {likeliest, NAN};

    uint64_t total = 0;
    each_token([&](int, float logit) { total += mass(logit - top_); });
    const float log_total = logf(static_cast<float>(team_.sum(total)) / kUnitMass);
    const int token = rule_.temperature > 0 ? draw() : likeliest;
    return {token, logits_[token] - top_ - log_total};
  }

 private:
  static constexpr float kUnitMass = 0x1p40F;
  static constexpr float kDeepest = 31.99F;  // no draw is this unlikely: the noise spans less

  template <class Body>
  EX_HD void each_token(const Body& body) const {
    constexpr int kLoads = 8;  // in flight at once
    for (int first = team_.rank(); first < vocab_; first += kLoads * team_.size()) {
      float logits[kLoads];
      EX_UNROLL for (int i = 0; i < kLoads; ++i) logits[i] =
          logits_[lesser(first + i * team_.size(), vocab_ - 1)];
      EX_UNROLL for (int i = 0; i < kLoads; ++i) {
        if (first + i * team_.size() < vocab_) body(first + i * team_.size(), logits[i]);
      }
    }
  }

  EX_HD static uint64_t mass(float log_ratio) { return static_cast<uint64_t>(expf(log_ratio) * kUnitMass); }

  // Calls body(token, nats below the likeliest token, the same in fixed point) for depths up to `limit`.
  template <class Body>
  EX_HD void each_candidate(uint32_t limit, const Body& body) const {
    each_token([&](int token, float logit) {
      const float nats = (top_ - logit) / rule_.temperature;
      if (nats > kDeepest) return;
      // Rounding up keeps the likeliest token apart from the rest at any temperature.
      const auto depth = static_cast<uint32_t>(ceilf(nats * 0x1p27F));
      if (depth <= limit) body(token, nats, depth);
    });
  }

  // The least depth down to which the candidates' weights add up to wanted(their total weight).
  template <class Weight, class Wanted>
  EX_HD uint32_t cut_off(uint32_t limit, const Weight& weight, const Wanted& wanted) {
    using Histogram = SampleHistogram;
    constexpr int kRuns = Histogram::kBins / Histogram::kBinsPerRun;
    uint64_t prefix = 0;
    uint64_t missing = 0;
    for (int shift = 2 * Histogram::kDigitBits; shift >= 0; shift -= Histogram::kDigitBits) {
      team_.sync();
      for (int bin = team_.rank(); bin < Histogram::kBins; bin += team_.size()) histogram_.bins[bin] = 0;
      team_.sync();
      each_candidate(limit, [&](int, float nats, uint32_t depth) {
        if (depth >> shift >> Histogram::kDigitBits != prefix) return;
        team_.add(&histogram_.bins[(depth >> shift) % Histogram::kBins], weight(nats));
      });
      team_.sync();
      for (int run = team_.rank(); run < kRuns; run += team_.size()) {
        uint64_t sum = 0;
        for (int i = 0; i < Histogram::kBinsPerRun; ++i)
          sum += histogram_.bins[run * Histogram::kBinsPerRun + i];
        histogram_.runs[run] = sum;
      }
      team_.sync();
      if (shift == 2 * Histogram::kDigitBits) {
        uint64_t total = 0;
        for (const uint64_t sum : histogram_.runs) total += sum;
        missing = lesser(greater<uint64_t>(wanted(total), 1), total);
      }
      int run = 0;
      while (run + 1 < kRuns && histogram_.runs[run] < missing) missing -= histogram_.runs[run++];
      int bin = run * Histogram::kBinsPerRun;
      while (bin + 1 < Histogram::kBins && histogram_.bins[bin] < missing) missing -= histogram_.bins[bin++];
      prefix = prefix << Histogram::kDigitBits | bin;
    }
    return static_cast<uint32_t>(prefix);
  }

  // The greatest logit plus Gumbel noise is a draw from the softmax. The noise depends only on the seed,
  // the position and the token, so a request's draws are its own.
  EX_HD int draw() {
    uint32_t limit = ~0U;
    if (rule_.top_k > 0 && rule_.top_k < vocab_) {
      limit = cut_off(limit, [](float) { return uint64_t{1}; }, [&](uint64_t) { return rule_.top_k; });
    }
    if (rule_.top_p < 1) {
      const auto share = [&](uint64_t total) {
        return static_cast<uint64_t>(static_cast<double>(total) * rule_.top_p);
      };
      limit = cut_off(limit, [](float nats) { return mass(-nats); }, share);
    }
    const uint64_t stream = mix_bits(rule_.seed) + (static_cast<uint64_t>(rule_.position) << 32);
    uint64_t best = 0;
    each_candidate(limit, [&](int token, float nats, uint32_t) {
      // Small values of `uniform` decide the winner, and a float holds those finely.
      const float uniform = (static_cast<float>(mix_bits(stream + token) >> 24) + 0.5F) * 0x1p-40F;
      best =
          greater(best, candidate(sort_key(-nats - logf(-log1pf(-lesser(uniform, 0x1.fffffep-1F)))), token));
    });
    return index_of(team_.max(best));
  }

  Team team_;
  const float* logits_;
  int vocab_;
  SampleRule rule_;
  SampleHistogram& histogram_;
  float top_ = 0;
};

}  // namespace expertly
