#include "engine/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace expertly {

double StepCosts::of(const DecodeLoad& load, int drafts) const {
  constexpr double kBatchLatency = 1.7;   // a single token has kernels of its own, with fewer launches
  constexpr double kKeysReadAgain = 0.5;  // by each draft; the processor's cache serves the rest
  // Reading and arithmetic overlap, but not perfectly.
  const auto products = [&](double read, double used, int tokens) {
    return std::hypot(read, used * tokens / ridge_tokens);
  };
  const int tokens = load.sequences * (drafts + 1);
  const double woken = expert_bytes * (1 - std::pow(1 - expert_share, tokens));
  const int64_t chosen = min(load.tokens, int64_t{sparse_tokens} * load.sequences);
  const double keys = kv_bytes_per_token * static_cast<double>(load.tokens) +
                      sparse_bytes_per_token * static_cast<double>(chosen);
  // A state is read and written, and drafts read it once more.
  const double caches =
      state_bytes * load.sequences * (drafts > 0 ? 3 : 2) + keys * (1 + kKeysReadAgain * drafts);
  const int passes = drafts_by_block ? min(drafts, 1) : drafts;
  const double pass = products(draft_bytes, draft_bytes, drafts_by_block ? tokens : load.sequences) +
                      draft_layers * layer_latency;
  return products(dense_bytes + woken, dense_bytes + expert_bytes * expert_share, tokens) + caches +
         layers * layer_latency * (tokens > 1 ? kBatchLatency : 1) + passes * pass;
}

int DraftPolicy::choose(const DecodeLoad& load) const {
  constexpr double kHope = 0.9;     // high, since a draft that is never tried is never measured
  constexpr double kMargin = 1.02;  // that one more draft must gain, as the costs are rough
  if (load.sequences == 0) return 0;
  int best = 0;
  double tokens = load.sequences, best_rate = tokens / costs_.of(load, 0);
  std::array chances{kHope, kHope}, reaches{1.0, 1.0};
  for (int drafts = 1; drafts <= most_; ++drafts) {
    for (const bool repeats : {false, true}) {
      // Each depth's estimate starts from that of the one before, with the weight of one observation.
      const Tally& tally = records_[repeats].tallies[drafts - 1];
      chances[repeats] = (tally.kept + chances[repeats]) / (tally.judged + 1);
      reaches[repeats] *= chances[repeats];
      tokens += reaches[repeats] * load.unmasked[repeats];
    }
    if (const double rate = tokens / costs_.of(load, drafts); rate > kMargin * best_rate) {
      best = drafts;
      best_rate = rate;
    }
  }
  return best;
}

void DraftPolicy::observe(bool repeats, int drafts, int kept) {
  Record& record = records_[repeats];
  for (int depth = 0; depth < min(kept + 1, drafts); ++depth) {
    record.tallies[depth].judged += 1;
    record.tallies[depth].kept += depth < kept;
  }
  if (kept > 0) record.steps_since_kept = 0;
}

// Plenty of evidence fades fast, so that the choice follows the text. Its last remains fade slowly, and ever
// more so while nothing is kept, since every retry of failed drafts costs time.
void DraftPolicy::end_step() {
  constexpr double kPlenty = 32;
  constexpr int64_t kShortLife = 20, kLongLife = 50, kLongestLife = 200;  // in steps
  for (Record& record : records_) {
    const int64_t long_life = std::clamp(++record.steps_since_kept, kLongLife, kLongestLife);
    for (Tally& tally : record.tallies) {
      const double retained = 1 - 1 / static_cast<double>(tally.judged > kPlenty ? kShortLife : long_life);
      tally = {tally.judged * retained, tally.kept * retained};
    }
  }
}

}  // namespace expertly
