#pragma once

#include <list>
#include <vector>

namespace expertly {

struct PrefixNode;

// One pool's pages: who holds them, and in what order those that only the prefix cache wants are given up.
// Page 0 is kept for padding.
class PagePool {
 public:
  explicit PagePool(int pages) : capacity_(pages), pages_(1) {}

  int size() const { return capacity_ - 1; }
  int free() const { return capacity_ - static_cast<int>(pages_.size() - free_.size()); }
  int idle() const { return static_cast<int>(idle_.size()); }  // cached, and held by nobody
  int available() const { return free() + idle(); }
  bool is_idle(int page) const { return pages_[page].holders == 0; }
  const std::list<int>& idle_pages() const { return idle_; }  // the least recently used first

  int take();  // a free page
  void hold(int page);
  void release(int page);

  // A cached page outlives its holders. Only a held page can become one.
  PrefixNode* node(int page) const { return pages_[page].node; }
  void cache(int page, PrefixNode* node) { pages_[page].node = node; }
  void uncache(int page);

 private:
  struct Page {
    int holders = 0;
    PrefixNode* node = nullptr;
    std::list<int>::iterator place;  // in idle_, while it is there
  };

  int capacity_;
  std::vector<Page> pages_;  // those that were ever used
  std::vector<int> free_;
  std::list<int> idle_;
};

}  // namespace expertly
