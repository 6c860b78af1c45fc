#include "engine/prefix_index.h"

#include <algorithm>
#include <string_view>

#include "core/common.h"

namespace expertly {

PrefixKey::PrefixKey(Prefix prefix, std::span<const int> sequence, int page, const std::string& cache_salt)
    : before(prefix), salt(page == 0 ? cache_salt : "") {
  std::ranges::copy(sequence.subspan(size_t{1} * page * kPageTokens, kPageTokens), tokens.begin());
}

size_t PrefixIndex::Hash::operator()(const PrefixKey& key) const {
  const std::hash<std::string_view> hash;
  return hash({reinterpret_cast<const char*>(key.tokens.data()), sizeof(key.tokens)}) ^
         mix_bits(key.before + hash(key.salt));
}

std::vector<PrefixNode*> PrefixIndex::match(std::span<const int> tokens, const std::string& salt) {
  std::vector<PrefixNode*> chain;
  for (int page = 0; page < std::ssize(tokens) / kPageTokens; ++page) {
    const auto found = nodes_.find({chain.empty() ? kEmptyPrefix : chain.back()->name, tokens, page, salt});
    if (found == nodes_.end()) break;
    chain.push_back(&found->second);
  }
  return chain;
}

PrefixNode& PrefixIndex::find_or_add(PrefixKey key, int groups) {
  const auto [entry, is_new] = nodes_.try_emplace(std::move(key));
  if (is_new) entry->second = {.key = &entry->first, .name = ++last_name_, .pages = std::vector<int>(groups)};
  return entry->second;
}

}  // namespace expertly
