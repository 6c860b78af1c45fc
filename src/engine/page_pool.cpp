#include "engine/page_pool.h"

#include "core/check.h"

namespace expertly {

int PagePool::take() {
  EX_ASSERT(free() > 0);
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
  EX_ASSERT(pages_[page].holders > 0);
  if (--pages_[page].holders > 0) return;
  if (pages_[page].node) {
    pages_[page].place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::uncache(int page) {
  pages_[page].node = nullptr;
  if (pages_[page].holders > 0) return;
  idle_.erase(pages_[page].place);
  free_.push_back(page);
}

}  // namespace expertly
