// Gives sequences their pages and states, and keeps the prefix cache. It knows nothing of models or devices.
#pragma once

#include "engine/cache_layout.h"
#include "engine/page_pool.h"
#include "engine/sequence.h"

namespace expertly {

// Steps run in the order of their planning, so a page may be given away, or shared, while an earlier step
// that uses it is still under way. Within one step, a page has one writer. Entries are written before any are
// read, so others may follow a prefill in its own step; a snapshot can be read only from the next step on.
class CacheManager {
 public:
  enum class Admission : uint8_t {
    no_room,
    now,
    next_step,  // it starts from a snapshot that the step being planned makes
  };

  CacheManager(CacheLayout layout, const Limits& limits);

  // Before a step is planned: takes back what only the last one needed.
  void begin_step();
  void slide_windows(Sequence& sequence);

  // Marks the snapshot that a waiting sequence would start from as just used, so that others go before it.
  void touch_snapshot(const Sequence& sequence);

  // Starts a run from the longest cached prefix, with pages for all of its history and for one window. Each
  // group keeps `headroom` pages available for others.
  Admission admit(Sequence& sequence, int headroom);

  // Extends the block tables towards `end` as far as the pools allow, and returns the position that they
  // reach.
  int reserve(Sequence& sequence, int end);

  // A chunk takes at most one snapshot, so a prefill may have to stop short of `end`.
  int end_of_prefill(const Sequence& sequence, int end) const;
  StateSlots plan_state(const Chunk& chunk);

  // Offers the pages of the first `length` tokens to the prefix cache. None of those may be an unverified
  // draft.
  void publish(Sequence& sequence, int length);

  void release(Sequence& sequence);

  // Takes the sequence's tokens, or all tokens, out of the prefix cache. Those who hold the pages keep them.
  void forget(const Sequence& sequence);
  void forget_all();

  void report(EngineStats& stats) const;

 private:
  using Chain = std::span<PrefixNode* const>;

  PagePool& pool_of(int group) { return pools_[layout_.groups()[group].pool]; }
  PagePool& states() { return pools_[layout_.state_pool()]; }
  int groups() const { return static_cast<int>(layout_.groups().size()); }
  int first_visible_page(int group, int position) const;
  std::vector<PrefixNode*> cached_prefix(const Sequence& sequence);
  int longest_hit(Chain chain, bool with_state) const;
  int take(int pool);
  void erase(const PrefixNode& node);
  bool make_room_for_decoding_snapshot(const Holding& holding);
  PrefixNode* last_snapshot_of(const Holding& holding);
  void publish_snapshot(Holding& holding, PrefixNode& node, bool decoding);

  CacheLayout layout_;
  Limits limits_;
  std::vector<PagePool> pools_;
  PrefixIndex index_;
  std::vector<int> snapshots_read_, snapshots_made_;  // held for the step being planned
};

}  // namespace expertly
