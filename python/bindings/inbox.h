// A stream's pieces, between the loop's thread and the reader's. The GIL guards it.
#pragma once

#include <functional>
#include <utility>
#include <variant>

#include "bindings.h"

namespace expertly::python {

template <class T>
void prefetch(const T* address) {
  __builtin_prefetch(static_cast<const void*>(address), 1);
  asm volatile("");  // or GCC finds that the caller has no effect, and drops the call
}

// Each id has one int for good, so that a token takes no memory but its place in a list.
inline std::vector<PyObject*> shared_ints;

inline nb::handle shared_int(int id) {
  if (id >= std::ssize(shared_ints)) shared_ints.resize(id + 1);
  if (!shared_ints[id]) shared_ints[id] = nb::int_(id).release().ptr();
  return shared_ints[id];
}

class Inbox {
 public:
  // A piece that ends nothing and has no optional field. It becomes a Piece only as it is read, so it mostly
  // gets the memory of an earlier one, and the garbage collector never sees many at once.
  struct Token {
    nb::object text;
    int index, choice, id;
    float logprob;
    int64_t weight_version;
  };

  explicit Inbox(int completions) : unfinished_(completions) {}

  void add(Token token) {
    entries_.emplace_back(std::move(token));
    ++news_;
  }
  void add_piece(const nb::object& piece);

  // The oldest piece, or a null object. `place` is where it goes in a list.
  nb::object take(size_t place = 0);

  // As `take`, but an empty inbox first calls its `wait`, if it has one, with `self`. The result is null if a
  // completion ended meanwhile, since the reader must then see whether a rank has failed.
  nb::object next(nb::handle self);
  void wait_with(std::function<void(nb::handle)> wait) { wait_ = std::move(wait); }

  // An event loop takes only pieces that are published, which they are once their step is over and shows in
  // the engine's stats. True if there were new ones.
  bool publish() {
    published_ += news_;
    return std::exchange(news_, 0) > 0;
  }

  // A list of the oldest of those, up to `most`, which is empty after the last piece. While the next has yet
  // to come, it is instead an asyncio.Future(**future_options), which `wake_waiters` completes.
  nb::object take_published(const nb::dict& future_options, size_t most);
  void wake_waiters();
  void drop_waiters() { waiters_.clear(); }

  void prefetch_oldest() const {
    prefetch(entries_.data() + taken_);
    prefetch(waiters_.data());
  }

  // Prefetches each waiting future on pass 0, and on pass 1 what it holds: its task's callback and context.
  void prefetch_waiters(int pass) const;

  size_t size() const { return entries_.size() - taken_; }
  int unfinished() const { return unfinished_; }  // the completions whose last piece has yet to be added

 private:
  nb::object add_waiter(const nb::dict& future_options);
  void prefetch_text(size_t ahead) const;

  std::vector<std::variant<Token, nb::object>> entries_;  // unlike a deque, it keeps its memory
  size_t taken_ = 0;
  size_t published_ = 0, news_ = 0;  // the pieces before the last `publish` that are left, and those since
  int unfinished_;
  std::function<void(nb::handle)> wait_;
  std::vector<nb::object> waiters_;
};

}  // namespace expertly::python
