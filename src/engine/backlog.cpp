#include "engine/backlog.h"

#include <utility>

namespace expertly {
namespace {

// A batch's last runs become text after its last step, when no work on the device hides that.
constexpr size_t kLongestRun = 128;

}  // namespace

Report Backlog::sift(const EngineStats& stats, std::vector<Generated> events) {
  Report report{.stats = stats};
  for (Generated& event : events) {
    Brief brief = Brief::of(event);
    if (const auto found = runs_.find(event.request); found != runs_.end()) {
      std::optional<Run>& run = found->second;
      if (run && event.finish == Finish::running && run->tokens.size() < kLongestRun) {
        run->tokens.push_back(event.token);
        run->logprobs.push_back(event.logprob);
        run->weight_versions.push_back(event.weight_version);
        run->experts.insert(run->experts.end(), event.experts.begin(), event.experts.end());
        continue;
      }
      if (run) report.runs.emplace_back(report.events.size(), std::move(*run));
      brief.token = Brief::kInFull;
      run.emplace();
      if (event.finish != Finish::running) runs_.erase(found);
    }
    report.briefs.push_back(brief);
    if (brief.token == Brief::kInFull) report.events.push_back(std::move(event));
  }
  report.all_held = report.briefs.empty() && !events.empty();
  return report;
}

}  // namespace expertly
