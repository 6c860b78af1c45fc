#include "engine/pages.h"

#include <algorithm>
#include <string_view>

namespace expertly {

PagePool::Key::Key(Prefix prefix, std::span<const int> page) : before(prefix) {
  std::ranges::copy(page.first<kPageTokens>(), tokens.begin());
}

size_t PagePool::Hash::operator()(const Key& key) const {
  static_assert(std::has_unique_object_representations_v<Key>);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&key), sizeof(key)});
}

int PagePool::take() {
  if (free() == 0) forget(idle_.front());
  if (free_.empty()) {
    free_.push_back(static_cast<int>(pages_.size()));
    pages_.emplace_back();
  }
  const int page = free_.back();
  free_.pop_back();
  pages_[page].holders = 1;
  return page;
}

void PagePool::hold(int page) {
  if (pages_[page].holders++ == 0) idle_.erase(pages_[page].place);
}

void PagePool::release(int page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].key) {
    pages_[page].place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

PagePool::Match PagePool::match(std::span<const int> tokens) const {
  Match match;
  for (; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    const auto found = index_.find({match.prefix, tokens});
    if (found == index_.end()) break;
    const Page& page = pages_[found->second];
    match.pages.push_back(found->second);
    match.prefix = page.prefix;
    match.idle += page.holders == 0;
  }
  return match;
}

PagePool::Prefix PagePool::publish(int page, Prefix before, std::span<const int> tokens) {
  const auto [entry, is_new] = index_.try_emplace({before, tokens}, page);
  if (is_new) {
    pages_[page].key = &entry->first;
    pages_[page].prefix = ++last_prefix_;
  }
  return pages_[entry->second].prefix;
}

void PagePool::forget(int page) {
  Page& state = pages_[page];
  if (!state.key) return;
  index_.erase(index_.find(*state.key));
  state.key = nullptr;
  if (state.holders > 0) return;
  idle_.erase(state.place);
  free_.push_back(page);
}

void PagePool::forget_all() {
  while (!index_.empty()) forget(index_.begin()->second);
}

}  // namespace expertly
