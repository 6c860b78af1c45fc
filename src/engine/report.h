// What a step gave, as bytes for another rank or process of the same build.
#pragma once

#include <string>
#include <string_view>

#include "expertly/llm.h"

namespace expertly {

struct Report {
  EngineStats stats;
  std::vector<Generated> events;

  std::string pack() const;
  static Report unpack(std::string_view bytes);
};

// Another engine's last stats, brought up to the number of requests that its reader knows to be unfinished.
EngineStats with_unfinished(EngineStats stats, int unfinished);

}  // namespace expertly
