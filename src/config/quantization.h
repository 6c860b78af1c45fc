#pragma once

#include "checkpoint/json.h"
#include "expertly/format.h"

namespace expertly {

// What a checkpoint's config declares.
struct Quantization {
  Format format = Format::bf16;
  std::vector<std::string> excluded;  // patterns: see matches_module
  std::vector<std::string> targets;   // likewise; empty for all

  static Quantization read(const Json& config, const std::filesystem::path& folder);
  bool covers(const std::string& module) const;
};

}  // namespace expertly
