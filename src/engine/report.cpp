#include "engine/report.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <ranges>
#include <utility>

#include "core/check.h"

namespace expertly {
namespace {

// A packed Brief is its difference from the one before, in half the bytes. One that differs by too much, or
// in its weight version, follows in full.
struct BriefChange {
  static constexpr int32_t kTooFar = std::numeric_limits<int32_t>::min();

  int32_t requests;
  int token;
  float logprob;
};

// Passes each plain value in `value` to the archive, which either reads it or writes it.
template <class Archive, class Value>
void walk(Archive& archive, Value& value) {
  const auto each = [&](auto&... parts) { (walk(archive, parts), ...); };
  if constexpr (std::is_trivially_copyable_v<Value>) {
    archive.copy(&value, sizeof value);
  } else if constexpr (std::ranges::range<Value>) {
    auto size = static_cast<uint32_t>(value.size());
    each(size);
    if constexpr (!std::is_const_v<Value>) value.resize(size);
    if constexpr (std::is_same_v<typename Value::value_type, Brief>) {
      archive.copy_briefs(value);
    } else if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
      if (size > 0) archive.copy(value.data(), size * sizeof value[0]);
    } else {
      for (auto& item : value) each(item);
    }
  } else if constexpr (requires { value.token; }) {
    // A new field must be added here, or this does not compile. Brief::of needs it too.
    auto& [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o] = value;
    each(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o);
  } else if constexpr (requires { value.events; }) {
    auto& [a, b, c, d, e] = value;
    each(a, b, c, d, e);
  } else if constexpr (requires { value.tokens; }) {
    auto& [a, b, c, d] = value;
    each(a, b, c, d);
  } else {
    auto& [first, second] = value;
    each(first, second);
  }
}

struct Packer {
  std::string bytes;

  void copy(const void* value, size_t size) { bytes.append(static_cast<const char*>(value), size); }

  void copy_briefs(const std::vector<Brief>& briefs) {
    for (Brief last{}; const Brief& brief : briefs) {
      const int64_t requests = brief.request - last.request;
      const bool near = std::in_range<int32_t>(requests) && brief.weight_version == last.weight_version;
      const BriefChange change{near ? static_cast<int32_t>(requests) : BriefChange::kTooFar, brief.token,
                               brief.logprob};
      copy(&change, sizeof change);
      if (change.requests == BriefChange::kTooFar) copy(&brief, sizeof brief);
      last = brief;
    }
  }
};

struct Unpacker {
  std::string_view bytes;

  void copy(void* value, size_t size) {
    EX_ASSERT(size <= bytes.size());
    std::memcpy(value, bytes.data(), size);
    bytes.remove_prefix(size);
  }

  void copy_briefs(std::vector<Brief>& briefs) {
    for (Brief last{}; Brief& brief : briefs) {
      BriefChange change{};
      copy(&change, sizeof change);
      brief = {last.request + change.requests, last.weight_version, change.token, change.logprob};
      if (change.requests == BriefChange::kTooFar) copy(&brief, sizeof brief);
      last = brief;
    }
  }
};

}  // namespace

Brief Brief::of(const Generated& event) {
  const bool in_full = event.finish != Finish::running || !event.top_logprobs.empty() ||
                       !event.experts.empty() || event.cached_tokens > 0 || !event.prompt_logprobs.empty() ||
                       !event.prompt_top_logprobs.empty() || !event.prompt_ranks.empty() ||
                       event.queue_seconds != 0 || event.rank != 0 || !event.candidates.empty();
  return {event.request, event.weight_version, in_full ? kInFull : event.token, event.logprob};
}

std::string Report::pack() const {
  Packer packer;
  walk(packer, *this);
  return std::move(packer.bytes);
}

Report Report::unpack(std::string_view bytes) {
  Report report;
  report.assign(bytes);
  return report;
}

void Report::assign(std::string_view bytes) {
  Unpacker unpacker{bytes};
  walk(unpacker, *this);
}

EngineStats with_unfinished(EngineStats stats, int unfinished) {
  stats.running = std::min(stats.running, unfinished);
  stats.waiting = unfinished - stats.running;
  if (unfinished == 0) stats.cached_pages = stats.pages - stats.free_pages;
  return stats;
}

}  // namespace expertly
