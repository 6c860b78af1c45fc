#include "engine/attention_groups.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/report.h"

namespace expertly {

AttentionGroups::AttentionGroups(const Ranks& ranks, const EngineStats& stats)
    : ranks_(ranks), balancer_(ranks.groups(), stats.pages), stats_(ranks.groups(), stats) {}

bool AttentionGroups::place(const Sequence& sequence) {
  return balancer_.place(sequence.id, sequence.tokens, sequence.params.cache_salt) == ranks_.group();
}

void AttentionGroups::flush() {
  balancer_.forget_prefixes();
  for (EngineStats& stats : stats_) stats.free_pages += std::exchange(stats.cached_pages, 0);
}

// Each group's first rank speaks for it.
std::vector<std::string> AttentionGroups::gather(std::string_view own) const {
  std::vector<std::string> all = ranks_.all_gather(ranks_.rank() == 0 ? own : "");
  for (size_t group = 0; group < stats_.size(); ++group) all[group].swap(all[group * ranks_.size()]);
  all.resize(stats_.size());
  return all;
}

std::vector<Generated> AttentionGroups::meet(const Plan& plan, const EngineStats& stats,
                                             std::vector<Generated> events) {
  const std::string own = std::string(reinterpret_cast<const char*>(&plan), sizeof plan) +
                          Report{stats, std::exchange(events, {})}.pack();
  shapes_.clear();
  drafts_.reset();
  for (const std::string_view message : gather(own)) {
    Plan theirs;
    std::memcpy(&theirs, message.data(), sizeof theirs);
    Report report = Report::unpack(message.substr(sizeof theirs));
    stats_[shapes_.size()] = report.stats;
    shapes_.push_back(theirs.shape);
    if (theirs.drafts) drafts_ = min(*theirs.drafts, drafts_.value_or(kMaxDrafts));
    std::ranges::move(report.events, std::back_inserter(events));
  }
  for (const Generated& event : events) {
    if (event.finish != Finish::running) balancer_.remove(event.request);
  }
  if (std::ranges::max(shapes_, {}, &StepShape::tokens).tokens == 0) {
    shapes_.clear();
  } else {
    StepShape::align(shapes_);
  }
  return events;
}

EngineStats AttentionGroups::stats() const {
  using Stats = EngineStats;
  Stats all;
  for (int group = 0; group < ranks_.groups(); ++group) {
    const Stats own = with_unfinished(stats_[group], balancer_.unfinished(group));
    for (const auto count :
         {&Stats::running, &Stats::waiting, &Stats::pages, &Stats::free_pages, &Stats::cached_pages})
      all.*count += own.*count;
    for (const auto total : {&Stats::preemptions, &Stats::prompt_tokens, &Stats::cached_tokens,
                             &Stats::generated_tokens, &Stats::drafted_tokens, &Stats::accepted_tokens})
      all.*total += own.*total;
  }
  return all;
}

std::vector<int64_t> AttentionGroups::sum(std::vector<int64_t> counts) const {
  if (counts.empty()) return counts;
  const size_t bytes = sizeof(int64_t) * counts.size();
  std::vector<int64_t> sums(counts.size());
  for (const std::string& theirs : gather({reinterpret_cast<const char*>(counts.data()), bytes})) {
    std::memcpy(counts.data(), theirs.data(), bytes);
    std::ranges::transform(sums, counts, sums.begin(), std::plus());
  }
  return sums;
}

}  // namespace expertly
