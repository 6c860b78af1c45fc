#include "engine/cache_manager.h"

#include <algorithm>
#include <utility>

namespace expertly {
namespace {

// Chat templates rewrite the last few tokens of a prompt in the next turn, so its snapshot lies before those.
int prompt_snapshot(const Sequence& sequence) {
  constexpr int kRewrittenTokens = 32;
  return max(sequence.length() - kRewrittenTokens, 0) / kPageTokens * kPageTokens;
}

// Where a prefill should next take a snapshot, or 0.
int next_snapshot(const Sequence& sequence, int after) {
  const Holding& holding = sequence.run.cache;
  const int last = prompt_snapshot(sequence);
  if (!holding.publishes || after >= last) return 0;
  return after < holding.branch ? min(holding.branch, last) : last;
}

}  // namespace

CacheManager::CacheManager(CacheLayout layout, const Limits& limits)
    : layout_(std::move(layout)), limits_(limits) {
  for (int pool = 0; pool < std::ssize(layout_.pools()); ++pool)
    pools_.emplace_back(layout_.pages_of(pool, limits));
}

int CacheManager::first_visible_page(int group, int position) const {
  const int window = layout_.groups()[group].window;
  return window > 0 ? max(position + 1 - window, 0) / kPageTokens : 0;
}

void CacheManager::begin_step() {
  for (std::vector<int>* held : {&snapshots_read_, &snapshots_made_}) {
    for (const int page : std::exchange(*held, {})) states().release(page);
  }
}

void CacheManager::slide_windows(Sequence& sequence) {
  for (int group = 1; group < groups(); ++group) {
    Holding::Table& table = sequence.run.cache.tables[group];
    for (const int end = first_visible_page(group, sequence.run.computed_tokens); table.first_held < end;
         ++table.first_held)
      pool_of(group).release(std::exchange(table.pages[table.first_held], 0));
  }
}

// In pages. Every group must have all that the next token can see, and a state needs a snapshot exactly
// there.
int CacheManager::longest_hit(Chain chain, bool with_state) const {
  std::vector<int> first_unbroken(groups());
  int best = 0;
  for (int pages = 1; pages <= std::ssize(chain); ++pages) {
    const PrefixNode& node = *chain[pages - 1];
    bool usable = !with_state || node.snapshot != 0;
    for (int group = 0; group < groups(); ++group) {
      if (node.pages[group] == 0) first_unbroken[group] = pages;
      usable &= first_unbroken[group] <= first_visible_page(group, pages * kPageTokens);
    }
    if (usable) best = pages;
  }
  return best;
}

std::vector<PrefixNode*> CacheManager::cached_prefix(const Sequence& sequence) {
  const int skippable = sequence.uses_prefix_cache ? sequence.first_output() : 0;
  return index_.match(std::span(sequence.tokens).first(skippable), sequence.params.cache_salt);
}

void CacheManager::touch_snapshot(const Sequence& sequence) {
  if (!layout_.has_state()) return;
  const std::vector<PrefixNode*> chain = cached_prefix(sequence);
  if (const int shared = longest_hit(chain, true); shared > 0) {
    states().hold(chain[shared - 1]->snapshot);
    states().release(chain[shared - 1]->snapshot);
  }
}

CacheManager::Admission CacheManager::admit(Sequence& sequence, int headroom) {
  const std::vector<PrefixNode*> chain = cached_prefix(sequence);
  const int shared = longest_hit(chain, layout_.has_state());
  const int snapshot = shared > 0 ? chain[shared - 1]->snapshot : 0;

  Holding holding{.publishes = sequence.uses_prefix_cache,
                  .published = shared,
                  .prefix = shared > 0 ? chain[shared - 1]->name : kEmptyPrefix,
                  .state_source = snapshot != 0 ? snapshot : StateSlots::kZero,
                  .branch = longest_hit(chain, false) * kPageTokens};
  std::vector<int> needed(pools_.size());
  for (int group = 0; group < groups(); ++group) {
    const CacheLayout::Group& kind = layout_.groups()[group];
    const int first = first_visible_page(group, shared * kPageTokens);
    const int end = min(first + CacheLayout::pages_needed(kind, sequence.length(), 0),
                        ceil_div(sequence.length(), kPageTokens));
    std::vector<int> pages(end);
    for (int i = first; i < shared; ++i) pages[i] = chain[i]->pages[group];
    needed[kind.pool] += headroom;
    for (int i = first; i < end; ++i) needed[kind.pool] += i >= shared || pool_of(group).is_idle(pages[i]);
    holding.tables.push_back({std::move(pages), first});
  }
  if (layout_.has_state()) needed[layout_.state_pool()] = 1 + (snapshot != 0 && states().is_idle(snapshot));
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (needed[pool] > pools_[pool].available()) return Admission::no_room;
  }

  // All that is shared must be held before anything is evicted.
  if (snapshot != 0) states().hold(snapshot);
  for (int group = 0; group < groups(); ++group) {
    const auto& [pages, first] = holding.tables[group];
    for (int i = first; i < shared; ++i) pool_of(group).hold(pages[i]);
  }
  for (int group = 0; group < groups(); ++group) {
    for (int& page : std::span(holding.tables[group].pages).subspan(shared))
      page = take(layout_.groups()[group].pool);
  }
  if (layout_.has_state()) holding.state = take(layout_.state_pool());
  sequence.run.cache = std::move(holding);
  sequence.run.computed_tokens = sequence.run.cached_tokens = shared * kPageTokens;
  return std::ranges::count(snapshots_made_, snapshot) > 0 ? Admission::next_step : Admission::now;
}

// Groups grow together, so that none takes pages that it cannot use for want of another's.
int CacheManager::reserve(Sequence& sequence, int end) {
  std::vector<Holding::Table>& tables = sequence.run.cache.tables;
  const auto size = [](const Holding::Table& table) { return static_cast<int>(table.pages.size()); };
  for (int pages = size(*std::ranges::min_element(tables, {}, size)); pages * kPageTokens < end; ++pages) {
    std::vector<int> needed(pools_.size());
    for (int group = 0; group < groups(); ++group) {
      const int pool = layout_.groups()[group].pool;
      if (size(tables[group]) == pages && ++needed[pool] > pools_[pool].available())
        return pages * kPageTokens;
    }
    for (int group = 0; group < groups(); ++group) {
      if (size(tables[group]) == pages) tables[group].pages.push_back(take(layout_.groups()[group].pool));
    }
  }
  return end;
}

int CacheManager::end_of_prefill(const Sequence& sequence, int end) const {
  if (!layout_.has_state()) return end;
  const int first = next_snapshot(sequence, sequence.run.computed_tokens);
  const int second = first > 0 ? next_snapshot(sequence, first) : 0;
  return second > 0 && second <= end ? first : end;
}

// A decode chunk's true start may be later than its `begin`. Its snapshot lies beyond every start that it can
// have, and is named in each step until one is known to have reached it.
StateSlots CacheManager::plan_state(const Chunk& chunk) {
  if (!layout_.has_state()) return {};
  const Sequence& sequence = *chunk.sequence;
  Holding& holding = chunk.sequence->run.cache;
  const int position = chunk.decodes() ? round_up(chunk.begin + sequence.run.pending_drafts + 1, kPageTokens)
                                       : next_snapshot(sequence, chunk.begin);
  if (holding.publishes && holding.pending.page == 0 && position > 0 && position <= chunk.end &&
      (chunk.decodes() ? make_room_for_decoding_snapshot(holding) : states().available() > 0))
    holding.pending = {take(layout_.state_pool()), position};
  const int source = std::exchange(holding.state_source, holding.state);
  if (source != holding.state && source != StateSlots::kZero) snapshots_read_.push_back(source);
  // A prefill's snapshot is published as the step is planned, and no other chunk of the step may take its
  // page.
  if (!chunk.decodes() && holding.pending.page != 0 && holding.pending.position > chunk.begin) {
    states().hold(holding.pending.page);
    snapshots_made_.push_back(holding.pending.page);
  }
  return {source, holding.state, holding.pending.page, holding.pending.position};
}

// Decoding takes a snapshot at every page, and would soon push out those of the running prompts, which other
// samples and next turns need. So it displaces only one whose prefix nobody holds, or else its own last.
bool CacheManager::make_room_for_decoding_snapshot(const Holding& holding) {
  if (states().free() > 0) return true;
  const std::list<int>& idle = states().idle_pages();
  const auto unused =
      std::ranges::find_if(idle, [&](int page) { return pool_of(0).is_idle(states().node(page)->pages[0]); });
  PrefixNode* node = unused != idle.end() ? states().node(*unused) : last_snapshot_of(holding);
  if (!node || !states().is_idle(node->snapshot)) return false;
  states().uncache(std::exchange(node->snapshot, 0));
  return true;
}

// Null if it has been evicted.
PrefixNode* CacheManager::last_snapshot_of(const Holding& holding) {
  PrefixNode* node = states().node(holding.last_snapshot);
  return node && node->name == holding.last_snapshot_prefix ? node : nullptr;
}

void CacheManager::publish(Sequence& sequence, int length) {
  Holding& holding = sequence.run.cache;
  for (; holding.publishes && holding.published < length / kPageTokens; ++holding.published) {
    PrefixNode& node = index_.find_or_add(
        {holding.prefix, sequence.tokens, holding.published, sequence.params.cache_salt}, groups());
    holding.prefix = node.name;
    for (int group = 0; group < groups(); ++group) {
      const int page = holding.tables[group].pages[holding.published];
      if (page == 0 || node.pages[group] != 0) continue;  // the cache keeps the page that it has
      node.pages[group] = page;
      pool_of(group).cache(page, &node);
    }
    if (holding.pending.position == (holding.published + 1) * kPageTokens)
      publish_snapshot(holding, node, holding.pending.position > sequence.prompt_tokens);
  }
}

// A sequence keeps only its latest snapshot from decoding, which is where its next turn would start.
void CacheManager::publish_snapshot(Holding& holding, PrefixNode& node, bool decoding) {
  const int page = std::exchange(holding.pending, {}).page;
  if (node.snapshot == 0) {
    node.snapshot = page;
    states().cache(page, &node);
    if (PrefixNode* last = last_snapshot_of(holding)) states().uncache(std::exchange(last->snapshot, 0));
    holding.last_snapshot = decoding ? page : 0;
    holding.last_snapshot_prefix = node.name;
  }
  states().release(page);
}

// The last pages go first, so that eviction shortens a prefix from its end.
void CacheManager::release(Sequence& sequence) {
  const Holding holding = std::exchange(sequence.run.cache, {});
  size_t longest = 0;
  for (const Holding::Table& table : holding.tables) longest = max(longest, table.pages.size());
  for (size_t i = longest; i-- > 0;) {
    for (int group = groups(); group-- > 0;) {
      const std::vector<int>& pages = holding.tables[group].pages;
      if (i < pages.size() && pages[i] != 0) pool_of(group).release(pages[i]);
    }
  }
  for (const int page : {holding.state, holding.pending.page,
                         holding.state_source == holding.state ? 0 : holding.state_source}) {
    if (page > 0) states().release(page);
  }
}

// A free page, or else the cached one that has been idle longest.
int CacheManager::take(int pool) {
  PagePool& pages = pools_[pool];
  if (pages.free() == 0) {
    const int page = pages.idle_pages().front();
    PrefixNode& node = *pages.node(page);
    if (pool == 0 && node.pages[0] == page) {
      erase(node);
    } else {
      pages.uncache(page);
      if (pool == layout_.state_pool()) node.snapshot = 0;
      for (int group = 0; group < groups(); ++group) {
        if (&pool_of(group) == &pages && node.pages[group] == page) node.pages[group] = 0;
      }
    }
  }
  return pages.take();
}

void CacheManager::erase(const PrefixNode& node) {
  for (int group = 0; group < groups(); ++group) {
    if (node.pages[group] != 0) pool_of(group).uncache(node.pages[group]);
  }
  if (node.snapshot != 0) states().uncache(node.snapshot);
  index_.erase(node);
}

void CacheManager::forget(const Sequence& sequence) {
  for (const PrefixNode* node : index_.match(sequence.tokens, sequence.params.cache_salt)) erase(*node);
}

void CacheManager::forget_all() {
  while (const PrefixNode* node = index_.any()) erase(*node);
}

// A page here is kPageTokens tokens in every group of the pool, which is what cache_tokens counts.
void CacheManager::report(EngineStats& stats) const {
  const PagePool& pool = pools_[layout_.main_pool()];
  const int groups = layout_.pools()[layout_.main_pool()].groups;
  stats.pages = pool.size() / groups;
  stats.free_pages = pool.free() / groups;
  stats.cached_pages = pool.available() / groups - stats.free_pages;
}

}  // namespace expertly
