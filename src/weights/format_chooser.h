// Which format each module's weights take.
#pragma once

#include <span>
#include <unordered_map>

#include "checkpoint/incoming.h"
#include "config/quantization.h"

namespace expertly {

// Stored tensors decide a module's format, because exclusion lists are often incomplete. The config
// decides where there are none.
class FormatChooser {
 public:
  // `wanted` applies to the modules that are stored as floats, and `head` to the output head.
  FormatChooser(Quantization declared, std::optional<Format> wanted, std::span<const Incoming> tensors = {},
                std::optional<Format> head = {});

  // `fused` names the stack that may hold the module instead. `wanted` never applies to a `precise` module.
  Format choose(const std::string& module, const std::string& fused, bool precise) const;

  std::optional<Format> head() const { return head_; }
  bool stores(const std::string& module) const;

 private:
  struct Stored {
    const Incoming* weight = nullptr;
    const Incoming* scale = nullptr;
  };
  Format stored_format(const Stored& stored) const;

  Quantization declared_;
  std::optional<Format> wanted_, head_;
  std::unordered_map<std::string, Stored> stored_;
};

}  // namespace expertly
