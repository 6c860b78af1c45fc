#include "engine/balancer.h"

#include <algorithm>

#include "core/common.h"
#include "ops/cache.h"

namespace expertly {
namespace {

// A request loads its group by its prompt's tokens, and by this many more for its output.
constexpr int kOutputTokens = 256;

// A cached token outweighs this many of load. So the samples of one prompt stay together, but a system prompt
// that all requests share soon spreads to every group.
constexpr int kAffinity = 8;

constexpr int kMinPrefixes = 1 << 10, kMaxPrefixes = 1 << 17;

// For each whole page, of the tokens up to its end.
std::vector<uint64_t> prefix_hashes(std::span<const int> tokens, const std::string& salt) {
  std::vector<uint64_t> hashes;
  uint64_t hash = 1;
  for (const char letter : salt) hash = mix_bits(hash + letter);
  for (size_t i = 0; i < tokens.size(); ++i) {
    hash = mix_bits(hash ^ tokens[i]);
    if ((i + 1) % kPageTokens == 0) hashes.push_back(hash);
  }
  return hashes;
}

}  // namespace

Balancer::Balancer(int groups, int pages)
    : groups_(groups, {.prefixes = std::vector<uint64_t>(std::clamp(pages, kMinPrefixes, kMaxPrefixes))}) {}

int Balancer::place(int64_t request, std::span<const int> prompt, const std::string& salt) {
  const std::vector<uint64_t> prefixes = prefix_hashes(prompt, salt);
  // Equal groups take turns, so that all their caches fill.
  const auto cost = [&](Group& group) {
    int64_t pages = std::ssize(prefixes);
    while (pages > 0 && group.slot(prefixes[pages - 1]) != prefixes[pages - 1]) --pages;
    return std::pair(group.load - pages * kPageTokens * kAffinity, group.last_request);
  };
  const auto chosen = std::ranges::min_element(groups_, {}, cost);
  const Placed placed{static_cast<int>(chosen - groups_.begin()), std::ssize(prompt) + kOutputTokens};
  for (const uint64_t prefix : prefixes) chosen->slot(prefix) = prefix;
  chosen->load += placed.load;
  chosen->last_request = request;
  ++chosen->unfinished;
  requests_[request] = placed;
  return placed.group;
}

void Balancer::remove(int64_t request) {
  const auto entry = requests_.extract(request);
  if (!entry) return;
  Group& group = groups_[entry.mapped().group];
  group.load -= entry.mapped().load;
  --group.unfinished;
}

void Balancer::remove_all() {
  while (busy()) remove(requests_.begin()->first);
}

void Balancer::forget_prefixes() {
  for (Group& group : groups_) std::ranges::fill(group.prefixes, 0);
}

}  // namespace expertly
