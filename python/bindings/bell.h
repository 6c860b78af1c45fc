// Tells an event loop which of its streams have new pieces. The GIL guards it.
#pragma once

#include "async_inbox.h"
#include "waking.h"

namespace expertly::python {

class Bell {
 public:
  // Until its last piece has been published.
  void watch(nb::handle_t<AsyncInbox> inbox) { watched_.push_back(nb::borrow(inbox)); }

  // After a step: publishes the new pieces, and if there are any, makes the descriptor readable.
  // Returns the inboxes that it no longer watches.
  std::vector<nb::typed<nb::object, AsyncInbox>> ring();

  // As a callback of the event loop: runs the tasks that wait for the inboxes that it was rung for.
  // Their callbacks get `finished`, a Future whose result is None, which a task reads faster than an inbox's.
  void answer(nb::handle finished);

  // In its place, if the event loop has closed. The garbage collector cannot see an inbox's waiters, so their
  // tasks would keep the engine alive.
  void drop_waiters();

  int fileno() const { return event_.get(); }
  int unanswered() const { return unanswered_; }  // rings

 private:
  void prefetch_after(size_t place) const;
  std::vector<nb::object> take_rung();

  EventFd event_;  // readable while `rung_for_` has any
  std::vector<nb::object> watched_, rung_for_;
  size_t next_ = 0;  // of `rung_for_`, to be answered
  int unanswered_ = 0;
};

}  // namespace expertly::python
