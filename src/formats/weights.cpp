#include "formats/weights.h"

#include <algorithm>
#include <array>
#include <span>

#include "core/check.h"

namespace expertly {
namespace {

constexpr std::array<std::string_view, 12> kNames = {"bf16",       "fp8",   "fp8-ue8m0", "fp8-channel",
                                                     "fp8-tensor", "nvfp4", "mxfp4",     "int4",
                                                     "f16",        "f32",   "bf16-pair", "mxfp4-fp8"};

}  // namespace

std::string_view name_of(Format format) { return kNames.at(static_cast<size_t>(format)); }

Format parse_format(std::string_view name) {
  const auto offered = std::span(kNames).first(static_cast<size_t>(Format::int4) + 1);
  const auto found = std::ranges::find(offered, name);
  EX_CHECK(found != offered.end(), "unknown weight format '{}': use one of {}", name,
           fmt::join(offered, ", "));
  return static_cast<Format>(found - offered.begin());
}

Weights Weights::place(Carver& memory, bool with_bias) const {
  const size_t matrices = static_cast<size_t>(experts) * parts;
  Weights placed = *this;
  placed.codes = memory.take<std::byte>(matrices * bytes_of_rows(rows));
  placed.scales = scales_of_rows(rows) > 0 ? memory.take<float>(matrices * scales_of_rows(rows)) : nullptr;
  placed.bias = with_bias ? memory.take<float>(matrices * rows) : nullptr;
  return placed;
}

}  // namespace expertly
