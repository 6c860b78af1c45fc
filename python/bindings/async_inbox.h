// An inbox that asyncio's tasks await. The GIL guards it.
#pragma once

#include "inbox.h"

namespace expertly::python {

// It is the future of all its readers (see asyncio.isfuture), so a token needs no Future and no Handle. A
// reader that wakes to find nothing waits again, so waking one is always safe.
class AsyncInbox : public Inbox {
 public:
  AsyncInbox(int completions, nb::handle loop) : Inbox(completions), loop_(loop) {}

  // Readers get only pieces that are published, which they are once their step is over and shows in the
  // engine's stats. True if there were new ones.
  bool publish() { return std::exchange(published_, size()) < size(); }

  bool done() const { return published_ > 0 || (unfinished() == 0 && size() == 0); }  // a wait is over
  nb::list take_published(size_t most);                                               // the oldest

  void add_waiter(nb::handle self, nb::handle callback, nb::handle context);

  // If the wait is over, calls the oldest waiter with `finished`. False if it called none. It is only for a
  // callback of the event loop, where no task is running.
  bool run_waiter(nb::handle finished);
  void schedule_waiters(nb::handle self);  // for the event loop's next turn
  void drop_waiters();

  void prefetch_self() const;
  void prefetch_waiter() const;  // the first, once the inbox itself is in the cache

  nb::object loop() const { return loop_(); }
  bool blocking = false;  // _asyncio_future_blocking

 private:
  struct Waiter {
    nb::object callback, context;
  };

  Waiter pop_waiter();

  size_t published_ = 0;
  std::pmr::vector<Waiter> waiters_{memory()};
  nb::weakref loop_;  // which may hold the stream, in a cycle that the garbage collector could not see
  unsigned waits_ = 0;
  std::array<const void*, 7> trail_{};  // of a recent waiter. They may be stale, so are only prefetched
};

inline AsyncInbox& inbox_of(nb::handle inbox) { return *nb::inst_ptr<AsyncInbox>(inbox); }

}  // namespace expertly::python
