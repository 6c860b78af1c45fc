#pragma once

#include <map>

#include "checkpoint/json.h"
#include "config/patterns.h"
#include "expertly/format.h"

namespace expertly {

// What a checkpoint's config declares.
struct Quantization {
  Format format = Format::bf16;
  std::vector<ModulePattern> excluded;
  std::vector<ModulePattern> targets;     // empty for all
  std::map<std::string, Format> named{};  // in mixed precision, the only modules that are quantised

  static Quantization read(const Json& config, const std::filesystem::path& folder);

  // A `precise` module, such as the output head, is quantised only if it is named.
  Format format_of(const std::string& module, bool precise = false) const;
  bool covers(const std::string& module) const { return format_of(module) != Format::bf16; }

  bool operator==(const Quantization&) const = default;
};

}  // namespace expertly
