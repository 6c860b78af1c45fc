// How many drafts a step should verify. It knows nothing of models or devices, and reads no clock, because
// every rank must choose alike.
#pragma once

#include <array>

#include "ops/step_jobs.h"

namespace expertly {

// The sequences that decode in the next step.
struct DecodeLoad {
  int sequences = 0;
  int64_t tokens = 0;  // in their caches

  // Those that can keep drafts, by Sequence::repeats. Lookup is right far more often within a repetition.
  std::array<int, 2> unmasked{};
};

// A roofline model of a decode step. Its unit of time is that of reading one byte.
struct StepCosts {
  double dense_bytes = 0;   // of the weights that every token reads
  double expert_bytes = 0;  // of all the routed experts
  double expert_share = 0;  // of those, for one token
  double state_bytes = 0, kv_bytes_per_token = 0;
  int layers = 0;

  // Sparse attention's entries are not among kv_bytes_per_token: it reads those of so many tokens at most.
  double sparse_bytes_per_token = 0;
  int sparse_tokens = 0;

  // Of one pass of a draft with weights.
  double draft_bytes = 0;
  int draft_layers = 0;
  bool drafts_by_block = false;  // one pass makes all the drafts, and not just one for each sequence

  double layer_latency = 0;  // of a layer's launches, for a single token
  double ridge_tokens = 1;   // whose arithmetic with some weights takes as long as reading those

  double of(const DecodeLoad& load, int drafts) const;
};

class DraftPolicy {
 public:
  static constexpr int kMaxChosen = 7;

  DraftPolicy(int most, const StepCosts& costs) : most_(most), costs_(costs) {}

  // The number that promises the most tokens in a unit of time.
  int choose(const DecodeLoad& load) const;

  // A sequence kept the first `kept` of its `drafts`.
  void observe(bool repeats, int drafts, int kept);

  // After each step, lets the past fade. With no drafts, optimism thus returns, and they are tried again.
  void end_step();

 private:
  struct Tally {
    double judged = 0, kept = 0;
  };

  struct Record {
    std::array<Tally, kMaxDrafts> tallies{};  // by depth: of the drafts whose predecessors were all kept
    int64_t steps_since_kept = 0;
  };

  int most_;
  StepCosts costs_;
  std::array<Record, 2> records_{};  // by Sequence::repeats
};

}  // namespace expertly
