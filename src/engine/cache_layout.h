// How the caches that a model declares share memory.
//
// Caches that keep the same tokens form a group, which has one block table for each sequence. Groups whose
// entries are alike draw on one pool, so that the pages which a window frees can serve a history. A pool is a
// few arrays, and a page is the same index in each: a group uses one array for each of its caches.
#pragma once

#include <algorithm>
#include <span>

#include "ops/cache.h"

namespace expertly {

struct Limits {
  int step_tokens;
  int sequences;  // at most step_tokens
  int pages;      // of each group, were all to take the same share, and one more for padding
  int context;    // at most what one sequence can hold alone
  int state_pages =
      0;           // for the running sequences and for snapshots: more than `sequences`, if there is a state
  int drafts = 0;  // the most that a step verifies for one sequence

  // A state keeps a record of each token in a step's sequences with drafts. More than the default are too
  // much arithmetic to gain anything.
  int records = 1024;

  // The most such tokens.
  int verified_tokens() const {
    return drafts == 0 ? 0 : std::min({records, step_tokens, sequences * (drafts + 1)});
  }
};

class CacheLayout {
 public:
  struct Group {
    int window;  // 0 keeps the whole history
    int pool;
  };
  struct Pool {
    std::vector<size_t> arrays;  // the bytes of a page in each
    int groups = 0;

    size_t page_bytes() const;
  };
  struct Placement {
    int pool, array;
    int group;  // kState for a state
  };
  static constexpr int kState = -1;

  explicit CacheLayout(std::span<const CacheSpec> caches);

  // Group 0 keeps the whole history, even if no layer does: token ids and chosen experts are filed by its
  // slots.
  const std::vector<Group>& groups() const { return groups_; }
  const std::vector<Pool>& pools() const { return pools_; }
  const std::vector<Placement>& places() const { return places_; }  // of the declared caches
  Placement token_ids() const { return token_ids_; }

  // The states of all layers are one page of a pool of their own.
  bool has_state() const { return state_pool_ >= 0; }
  int state_pool() const { return state_pool_; }
  size_t state_bytes() const { return has_state() ? pools_[state_pool_].page_bytes() : 0; }

  // The first pool that holds layers' entries, or else that of the token ids.
  int main_pool() const { return ids_apart_ && groups_.size() > 1 ? 1 : 0; }

  // With page 0, which is for padding.
  int pages_of(int pool, const Limits& limits) const;
  size_t bytes(const Limits& limits) const;

  // The most pages that a sequence of this length cannot do without in a group.
  static int pages_needed(const Group& group, int length, int drafts);

  // The least Limits::pages with which a sequence of this length can run alone.
  int pages_for(int length, int drafts) const;

 private:
  void add_pool(std::span<const CacheSpec> caches, const std::vector<int>& members);
  int window_pages(int pool, const Limits& limits) const;  // 0 for other pools

  std::vector<Group> groups_;
  std::vector<Pool> pools_;
  std::vector<Placement> places_;
  Placement token_ids_{};
  bool ids_apart_ = false;  // group 0 holds nothing else
  int state_pool_ = -1;
};

}  // namespace expertly
