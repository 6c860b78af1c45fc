#pragma once

#include <array>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "ops/attention_op.h"

namespace expertly {

// The KV cache's pages: who holds them, and which full ones can be found again by their tokens.
// Page 0 is kept for padding.
class PagePool {
 public:
  // Names a run of whole pages from the start of a sequence. No name is ever given twice, so a page can be
  // reached only through exactly the tokens that came before it.
  using Prefix = uint64_t;
  static constexpr Prefix kEmptyPrefix = 0;

  struct Match {
    std::vector<int> pages;
    Prefix prefix = kEmptyPrefix;
    int idle = 0;  // those of the pages that nobody holds, which count as available
  };

  explicit PagePool(int pages) : capacity_(pages), pages_(1) {}

  int free() const { return capacity_ - static_cast<int>(pages_.size() - free_.size()); }
  int idle() const { return static_cast<int>(idle_.size()); }
  int available() const { return free() + idle(); }

  // A free page, or else the cached one that has been idle longest. One must be available.
  int take();
  void hold(int page);
  void release(int page);

  // The cached pages that the tokens start with.
  Match match(std::span<const int> tokens) const;

  // Offers a held page that has these tokens after `before`, and returns the longer prefix. If the cache has
  // such a page already, it keeps that one.
  Prefix publish(int page, Prefix before, std::span<const int> tokens);

  // Takes a page, or all pages, out of the prefix cache. Those who hold them keep them.
  void forget(int page);
  void forget_all();

 private:
  struct Key {
    Prefix before;
    std::array<int, kPageTokens> tokens;

    Key(Prefix prefix, std::span<const int> page);
    bool operator==(const Key&) const = default;
  };
  struct Hash {
    size_t operator()(const Key& key) const;
  };
  struct Page {
    int holders = 0;
    const Key* key = nullptr;  // in index_, while it is cached
    Prefix prefix = kEmptyPrefix;
    std::list<int>::iterator place;  // in idle_, while it is there
  };

  int capacity_;
  std::vector<Page> pages_;  // those that were ever used
  std::vector<int> free_;
  std::list<int> idle_;  // the least recently used first
  std::unordered_map<Key, int, Hash> index_;
  Prefix last_prefix_ = kEmptyPrefix;
};

}  // namespace expertly
