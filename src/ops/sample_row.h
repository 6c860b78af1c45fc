// A surveyed row of logits as a distribution: its sums, its cut-offs and its order. The slices' states say
// which slices can matter, and only those are read again.
#pragma once

#include "ops/sample_survey.h"

namespace expertly {

constexpr int kNucleusBins = 2048;  // three rounds of radix select cover a float's 32 bits

// The tokens whose logits reach a floor, and the sum of their weights. The row's top token weighs 1.
struct Support {
  float floor;
  float sum_exp;
};

// All of a crew's threads make each call together, and all get its result.
template <class Crew, class Team, int kLanes>
struct SurveyedRow {
  const float* logits;
  int vocab;
  Slice* slices;
  float inverse_temperature;
  float top = 0;  // the greatest logit

  template <class Group = Crew>
  EX_HD uint64_t best() const {
    uint64_t best = 0;
    for (int s = Group::rank(); s < slice_count(); s += Group::size()) best = max(best, slices[s].best);
    return Group::max(best);
  }

  // Over the whole row, or over what the last truncate() left.
  EX_HD float sum_exp() const {
    float total = 0;
    for (int s = Crew::rank(); s < slice_count(); s += Crew::size())
      total += slices[s].sum_exp * expf((slices[s].top - top) * inverse_temperature);
    return Crew::sum(total);
  }

  // Makes each slice's sum that of its logits which reach the floor, and returns the row's.
  EX_HD float truncate(float floor) const {
    Crew::sync();
    for (int s = Crew::rank() / kLanes; s < slice_count(); s += Crew::size() / kLanes) {
      const float peak = slices[s].top;
      const float sum = peak < floor ? 0 : Logits(logits, vocab, s).sum_exp(peak, inverse_temperature, floor);
      if (Team::rank() == 0) slices[s].sum_exp = sum;
    }
    Crew::sync();
    return sum_exp();
  }

  // A floor that just the k greatest logits reach, by bisection. The k-th greatest of the slices' tops is
  // a close lower bound, above which few slices need reading.
  EX_HD float top_k_floor(int k) const {
    float bound = -INFINITY;
    for (int s = Crew::rank(); s < slice_count(); s += Crew::size()) {
      int reaching = 0;
      for (int other = 0; other < slice_count(); ++other) reaching += slices[other].top >= slices[s].top;
      if (reaching >= k) bound = max(bound, slices[s].top);
    }
    uint32_t low = sort_key(Crew::max(bound));
    for (uint32_t high = sort_key(top) + 1; high - low > 1;) {
      const uint32_t middle = low + (high - low) / 2;
      const float floor = value_of_key(middle);
      int reaching = 0;
      scan(floor, [&](float logit, int /*token*/) { reaching += logit >= floor; });
      reaching = Crew::sum(reaching);
      (reaching >= k ? low : high) = middle;
      if (reaching == k) break;
    }
    return value_of_key(low);
  }

  // The fewest tokens of `within` that weigh `target`, or all of them if they weigh less. It is a radix
  // select on the logits' keys, with weights in fixed point so that the histogram's bits repeat. `bins` is
  // the crew's own, with room for kNucleusBins.
  EX_HD Support nucleus(Support within, float target, uint32_t* bins) const {
    // All the tokens under this bound together weigh less than what the nucleus leaves out.
    const float spare = max(within.sum_exp - target, 0.0F) / static_cast<float>(vocab);
    const float bound = target <= 1 ? top : top + logf(spare) / inverse_temperature;
    const float unit = floorf(0x1p31F / within.sum_exp);  // whole, so that the top token's weight is exact
    const auto wanted = static_cast<uint32_t>(ceilf(target * unit));
    uint32_t low = sort_key(max(within.floor, bound));
    uint32_t high = sort_key(top);
    uint32_t above = 0;  // the weight of the keys over `high`
    while (true) {
      int shift = 0;
      while ((high - low) >> shift >= kNucleusBins) ++shift;
      Crew::sync();
      for (int bin = Crew::rank(); bin < kNucleusBins; bin += Crew::size()) bins[bin] = 0;
      Crew::sync();
      scan(value_of_key(low), [&](float logit, int /*token*/) {
        const uint32_t depth = high - sort_key(logit);
        if (depth > high - low) return;
        const float weight = rintf(expf((logit - top) * inverse_temperature) * unit);
        atomic_add(bins[depth >> shift], static_cast<uint32_t>(weight));
      });
      Crew::sync();
      const uint32_t bin = find_bin(bins, (high - low) >> shift, wanted, above);
      high -= bin << shift;
      if (shift == 0) return {value_of_key(high), static_cast<float>(above + bins[bin]) / unit};
      low = high - min(high - low, (1U << shift) - 1);
    }
  }

  // The token's place when the row is sorted by logit, and then by id, from 1.
  EX_HD int rank_of(int token) const {
    const uint64_t own = candidate(sort_key(logits[token]), token);
    int ahead = 0;
    scan(logits[token], [&](float logit, int other) { ahead += candidate(sort_key(logit), other) > own; });
    return 1 + Crew::sum(ahead);
  }

  // Sets a bit for each token that reaches the floor, and clears the others.
  EX_HD void write_bitmap(float floor, uint32_t* words) const {
    for (int first = 32 * Crew::rank(); first < vocab; first += 32 * Crew::size()) {
      const int count = slices[first / Slice::kTokens].top < floor ? 0 : min(vocab - first, 32);
      uint32_t word = 0;
      for (int bit = 0; bit < count; ++bit)
        word |= static_cast<uint32_t>(logits[first + bit] >= floor) << bit;
      words[first / 32] = word;
    }
  }

  // Returns the tokens in order, one for each call. Only one team calls it, and it uses up Slice::best.
  EX_HD int pop_best() const {
    const uint64_t taken = best<Team>();
    const int slice = index_of(taken) / Slice::kTokens;
    const uint64_t next = Logits(logits, vocab, slice).best_after(taken);
    if (Team::rank() == 0) slices[slice].best = next;
    Team::sync();
    return index_of(taken);
  }

  EX_HD int slice_count() const { return slices_of(vocab); }

 private:
  using Logits = SliceLogits<Team, kLanes>;

  // Visits this thread's share of each slice that reaches the floor.
  template <class Visit>
  EX_HD void scan(float floor, const Visit& visit) const {
    for (int s = Crew::rank() / kLanes; s < slice_count(); s += Crew::size() / kLanes) {
      if (slices[s].top >= floor) Logits(logits, vocab, s).for_each(visit);
    }
  }

  // The first bin at which the running sum reaches `wanted`, or else `last`. Adds the earlier bins to `sum`.
  EX_HD static uint32_t find_bin(const uint32_t* bins, uint32_t last, uint32_t wanted, uint32_t& sum) {
    uint32_t bin = 0;
    for (uint32_t stride = kNucleusBins / 2; stride > 0; stride /= 2) {
      if (bin + stride > last) continue;
      uint32_t weight = 0;
      for (uint32_t i = Crew::rank(); i < stride; i += Crew::size()) weight += bins[bin + i];
      weight = Crew::sum(weight);
      if (sum + weight >= wanted) continue;
      sum += weight;
      bin += stride;
    }
    return bin;
  }
};

}  // namespace expertly
