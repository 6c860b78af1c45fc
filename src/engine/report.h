// What a step gave, as bytes for another rank or process of the same build.
#pragma once

#include <string>
#include <string_view>

#include "expertly/llm.h"

namespace expertly {

// Tokens of one request, with neither its first nor its last.
struct Run {
  std::vector<int> tokens;
  std::vector<float> logprobs;
  std::vector<int64_t> weight_versions;
  std::vector<uint16_t> experts;
};

struct Report {
  EngineStats stats;
  std::vector<Generated> events{};

  // From a Backlog.
  std::vector<std::pair<size_t, Run>> runs{};  // each with the place of the event that follows it
  bool all_held = false;                       // the step gave tokens, and none of them is here

  std::string pack() const;
  static Report unpack(std::string_view bytes);
};

// Another engine's last stats, brought up to the number of requests that its reader knows to be unfinished.
EngineStats with_unfinished(EngineStats stats, int unfinished);

}  // namespace expertly
