#pragma once

#include "checkpoint/json.h"
#include "config/patterns.h"
#include "expertly/format.h"

namespace expertly {

// What a checkpoint's config declares.
struct Quantization {
  Format format = Format::bf16;
  std::vector<ModulePattern> excluded;
  std::vector<ModulePattern> targets;  // empty for all

  static Quantization read(const Json& config, const std::filesystem::path& folder);
  bool covers(const std::string& module) const;
  bool operator==(const Quantization&) const = default;
};

}  // namespace expertly
