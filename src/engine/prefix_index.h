// Finds cached pages by their tokens.
#pragma once

#include <array>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "ops/cache.h"

namespace expertly {

// Names a run of whole pages from the start of a sequence. No name is ever given twice, so a page can be
// reached only through exactly the tokens that came before it.
using Prefix = uint64_t;
constexpr Prefix kEmptyPrefix = 0;

struct PrefixKey {
  Prefix before;
  std::array<int, kPageTokens> tokens;
  std::string salt;  // only on a first page, from which the others inherit it

  // Of the sequence's page that follows `before`.
  PrefixKey(Prefix prefix, std::span<const int> sequence, int page, const std::string& cache_salt);
  bool operator==(const PrefixKey&) const = default;
};

// The last page of a prefix.
struct PrefixNode {
  const PrefixKey* key = nullptr;
  Prefix name = kEmptyPrefix;
  std::vector<int>
      pages{};       // for each group, or 0 where that has been evicted. Group 0's lasts as long as the node
  int snapshot = 0;  // the state after the prefix, or 0
};

class PrefixIndex {
 public:
  // The nodes of the whole pages that the tokens start with.
  std::vector<PrefixNode*> match(std::span<const int> tokens, const std::string& salt);

  PrefixNode& find_or_add(PrefixKey key, int groups);
  void erase(const PrefixNode& node) { nodes_.erase(nodes_.find(*node.key)); }
  PrefixNode* any() { return nodes_.empty() ? nullptr : &nodes_.begin()->second; }

 private:
  struct Hash {
    size_t operator()(const PrefixKey& key) const;
  };

  std::unordered_map<PrefixKey, PrefixNode, Hash> nodes_;
  Prefix last_name_ = kEmptyPrefix;
};

}  // namespace expertly
