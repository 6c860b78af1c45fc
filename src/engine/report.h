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

// An event that has only these fields and ends nothing, as most do, in a tenth of the memory.
struct Brief {
  static constexpr int kInFull = -2;  // as a token: it stands for the next of Report::events

  int64_t request, weight_version;
  int token;
  float logprob;

  static Brief of(const Generated& event);
  Generated expanded() const {
    return {.request = request, .token = token, .logprob = logprob, .weight_version = weight_version};
  }
};

struct Report {
  EngineStats stats;
  std::vector<Generated> events{};

  // From a Backlog.
  std::vector<Brief> briefs{};                 // all the events in order
  std::vector<std::pair<size_t, Run>> runs{};  // each with the place in `events` of the one after it
  bool all_held = false;                       // the step gave tokens, and none of them is here

  std::string pack() const;
  static Report unpack(std::string_view bytes);
  void assign(std::string_view bytes);  // as `unpack`, into the memory that it already has
};

// Another engine's last stats, brought up to the number of requests that its reader knows to be unfinished.
EngineStats with_unfinished(EngineStats stats, int unfinished);

}  // namespace expertly
