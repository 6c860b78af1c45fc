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
constexpr auto kOffered = std::span(kNames).first(static_cast<size_t>(Format::int4) + 1);

}  // namespace

std::string_view name_of(Format format) { return kNames.at(static_cast<size_t>(format)); }

Format parse_format(std::string_view name) {
  const auto found = std::ranges::find(kOffered, name);
  EX_CHECK(found != kOffered.end(), "unknown weight format '{}': use one of {}", name,
           fmt::join(kOffered, ", "));
  return static_cast<Format>(found - kOffered.begin());
}

void require_offered(Format format) {
  EX_CHECK(static_cast<size_t>(format) < kOffered.size(),
           "the weight format {} is the library's own: use one of {}", name_of(format),
           fmt::join(kOffered, ", "));
}

void require_whole_groups(std::string_view module, Format format, int cols) {
  EX_CHECK(!is_four_bit(format) || cols % Atom::scale_cols(format) == 0,
           "{} has {} columns, and {} needs a multiple of {}", module, cols, name_of(format),
           Atom::scale_cols(format));
}

Weights Weights::place(Carver& memory, bool with_bias) const {
  const size_t matrices = static_cast<size_t>(experts) * parts;
  Weights placed = *this;
  placed.codes = memory.take<std::byte>(matrices * bytes_of_rows(rows));
  placed.scales = scales_of_rows(rows) > 0 ? memory.take<float>(matrices * scales_of_rows(rows)) : nullptr;
  placed.bias = with_bias ? memory.take<float>(matrices * rows) : nullptr;
  return placed;
}

size_t Weights::placed_bytes(bool with_bias) const {
  Carver measured;
  place(measured, with_bias);
  return measured.used();
}

}  // namespace expertly
