#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <utility>

#include "expertly/error.h"

namespace expertly {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_device(fmt::format_string<Args...> message, Args&&... args) {
  throw DeviceError(fmt::format(message, std::forward<Args>(args)...));
}

inline std::string human_bytes(size_t bytes) {
  constexpr double kMiB = 1 << 20;
  const double mib = static_cast<double>(bytes) / kMiB;
  return mib < 1024 ? fmt::format("{:.1f} MiB", mib) : fmt::format("{:.1f} GiB", mib / 1024);
}

}  // namespace expertly

// A macro, so that the message's arguments cost nothing while the condition holds.
#define EX_CHECK(condition, ...) ((condition) ? void() : ::expertly::fail(__VA_ARGS__))

// For what only a bug in Expertly can break. It throws in every build, since nothing may abort the caller.
#define EX_ASSERT(condition) \
  EX_CHECK(condition, "a bug in Expertly: {} fails at {}:{}", #condition, __FILE_NAME__, __LINE__)
