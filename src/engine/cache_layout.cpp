#include "engine/cache_layout.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/carver.h"

namespace expertly {
namespace {

using Keep = CacheSpec::Keep;
using ByWindow = std::map<int, std::vector<int>>;

bool have_like_entries(const CacheSpec& a, const CacheSpec& b) {
  return a.heads == b.heads && a.heads_by_rank == b.heads_by_rank && a.width == b.width &&
         a.dtype == b.dtype && a.tokens_per_entry == b.tokens_per_entry;
}

// The caches in each group of a pool. More make fewer block tables, but a group that is not full wastes its
// pages' other arrays. No window may waste more than an eighth of what it uses.
int choose_depth(const ByWindow& kinds, int caches) {
  int best = 1;
  for (int depth = 2, fewest = caches; depth <= caches; ++depth) {
    int groups = 0;
    bool frugal = true;
    for (const auto& [window, members] : kinds) {
      const auto count = static_cast<int>(members.size());
      groups += ceil_div(count, depth);
      frugal &= 8 * round_up(count, depth) <= 9 * count;
    }
    if (!frugal || groups >= fewest) continue;
    best = depth;
    fewest = groups;
  }
  return best;
}

}  // namespace

size_t CacheLayout::Pool::page_bytes() const {
  return std::accumulate(arrays.begin(), arrays.end(), size_t{0});
}

CacheLayout::CacheLayout(std::span<const CacheSpec> caches) : places_(caches.size()) {
  // Histories come first, so that group 0 is one.
  std::vector<int> order(caches.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int cache) { return caches[cache].keep; });
  ids_apart_ = order.empty() || caches[order.front()].keep != Keep::history;
  if (ids_apart_) {
    groups_.push_back({.window = 0, .pool = 0});
    pools_.push_back({.groups = 1});
  }

  while (!order.empty() && caches[order.front()].keep != Keep::state) {
    const auto is_alike = [&, first = order.front()](int cache) {
      return caches[cache].keep != Keep::state && have_like_entries(caches[cache], caches[first]);
    };
    std::vector<int> members;
    std::ranges::copy_if(order, std::back_inserter(members), is_alike);
    std::erase_if(order, is_alike);
    add_pool(caches, members);
  }
  if (!order.empty()) {
    state_pool_ = static_cast<int>(pools_.size());
    std::vector<size_t>& arrays = pools_.emplace_back().arrays;
    for (const int cache : order) {
      places_[cache] = {state_pool_, static_cast<int>(arrays.size()), kState};
      arrays.push_back(caches[cache].page_bytes());
    }
  }
  token_ids_ = {0, static_cast<int>(pools_[0].arrays.size()), 0};
  pools_[0].arrays.push_back(sizeof(int) * kPageTokens);
}

void CacheLayout::add_pool(std::span<const CacheSpec> caches, const std::vector<int>& members) {
  ByWindow kinds;
  for (const int cache : members) kinds[caches[cache].window].push_back(cache);
  const int depth = choose_depth(kinds, static_cast<int>(members.size()));
  const auto pool = static_cast<int>(pools_.size());
  pools_.push_back({.arrays = std::vector(depth, caches[members.front()].page_bytes())});
  for (const auto& [window, kind] : kinds) {
    for (int i = 0; i < std::ssize(kind); ++i) {
      if (i % depth == 0) {
        groups_.push_back({window, pool});
        ++pools_[pool].groups;
      }
      places_[kind[i]] = {pool, i % depth, static_cast<int>(groups_.size()) - 1};
    }
  }
}

// Beside a history, a pool of nothing but windows would mostly lie idle if it had as many pages. It gets
// twice what sequences of kUsualLength hold, so that ended ones leave their windows for prefix hits.
int CacheLayout::window_pages(int pool, const Limits& limits) const {
  constexpr int kUsualLength = 8192, kUsualPages = kUsualLength / kPageTokens;
  const int64_t all = limits.pages - 1;
  const int usual = min(ceil_div(limits.context, kPageTokens), kUsualPages);
  int64_t pages = 0;
  for (const Group& group : groups_) {
    if (group.pool != pool) continue;
    if (group.window == 0 || ids_apart_) return 0;
    const int held = pages_needed(group, limits.context, limits.drafts);
    const int for_a_step = max(ceil_div(limits.step_tokens, kPageTokens), kUsualPages);
    pages += min(all, for_a_step + held + 2 * held * all / usual);
  }
  return static_cast<int>(pages);
}

int CacheLayout::pages_of(int pool, const Limits& limits) const {
  if (pool == state_pool_) return limits.state_pages + 1;
  if (const int pages = window_pages(pool, limits); pages > 0) return pages + 1;
  if (pool > 0 || !ids_apart_) return (limits.pages - 1) * pools_[pool].groups + 1;
  // Ids are small beside any layer's entries, so they get room for sequences far longer than their windows.
  constexpr int64_t kIdsForEachEntry = 16;
  constexpr int64_t kMaxIdPages = 1 << 20;
  const int64_t wanted = min(kIdsForEachEntry * (limits.pages - 1), kMaxIdPages);
  return max(static_cast<int>(wanted), ceil_div(limits.context, kPageTokens)) + 1;
}

size_t CacheLayout::bytes(const Limits& limits) const {
  size_t total = 0;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    for (const size_t page_bytes : pools_[pool].arrays)
      total += round_up(page_bytes * pages_of(pool, limits), Carver::kAlignment);
  }
  return total;
}

// While a step with drafts is under way the host knows the length only to within them, and the next step adds
// as many again. Such a span may begin at the end of a page.
int CacheLayout::pages_needed(const Group& group, int length, int drafts) {
  const int all = ceil_div(length, kPageTokens);
  return group.window == 0 ? all : min(all, ceil_div(group.window + 2 * drafts - 1, kPageTokens) + 1);
}

int CacheLayout::pages_for(int length, int drafts) const {
  std::vector<int> needed(pools_.size());
  int most = 1;
  for (const Group& group : std::span(groups_).subspan(ids_apart_ ? 1 : 0)) {
    needed[group.pool] += pages_needed(group, length, drafts);
    most = max(most, ceil_div(needed[group.pool], pools_[group.pool].groups));
  }
  return most + 1;
}

}  // namespace expertly
