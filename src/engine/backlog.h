// Holds back the tokens of requests that nobody reads one by one, so that their reader has no work in most
// steps, and takes them a run at a time.
#pragma once

#include <optional>
#include <unordered_map>

#include "engine/report.h"

namespace expertly {

class Backlog {
 public:
  // The request may not ask for top_logprobs, ranks or candidates, which a Run does not keep.
  void add(int64_t request) { runs_.try_emplace(request); }
  void remove(int64_t request) { runs_.erase(request); }

  // A request's first and last events always pass.
  Report sift(const EngineStats& stats, std::vector<Generated> events);

 private:
  std::unordered_map<int64_t, std::optional<Run>> runs_;  // with none until the first event
};

}  // namespace expertly
