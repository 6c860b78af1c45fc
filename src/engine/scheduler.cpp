#include "engine/scheduler.h"

#include <algorithm>

#include "ops/ops.h"

namespace expertly {

Scheduler::Scheduler(const Limits& limits) : limits_(limits) {
  for (int page = limits.pages - 1; page > 0; --page) free_pages_.push_back(page);
}

void Scheduler::remove(int64_t id) {
  for (std::list<Sequence>* list : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*list, id, &Sequence::id);
    if (found == list->end()) continue;
    free_pages_.insert(free_pages_.end(), found->pages.rbegin(), found->pages.rend());
    list->erase(found);
    return;
  }
}

bool Scheduler::admit() {
  if (waiting_.empty() || std::ssize(running_) >= limits_.sequences) return false;
  const int needed = ceil_div(waiting_.front().max_length, kPageTokens);
  if (needed > std::ssize(free_pages_)) return false;
  waiting_.front().pages.assign(free_pages_.rbegin(), free_pages_.rbegin() + needed);
  free_pages_.resize(free_pages_.size() - needed);
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

// Only the newest running sequence can be part-way through its prompt, so those that decode come first.
std::vector<Chunk> Scheduler::next_step() {
  std::vector<Chunk> chunks;
  int budget = limits_.step_tokens;
  const auto take = [&](Sequence& sequence) {
    const int tokens = std::min(budget, static_cast<int>(sequence.tokens.size()) - sequence.cached);
    if (tokens > 0) chunks.push_back({&sequence, tokens});
    budget -= tokens;
  };
  std::ranges::for_each(running_, take);
  while (budget > 0 && admit()) take(running_.back());
  return chunks;
}

}  // namespace expertly
