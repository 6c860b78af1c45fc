// Tells an event loop which of its streams have new pieces. The GIL guards it.
#pragma once

#include "inbox.h"
#include "waking.h"

namespace expertly::python {

class Bell {
 public:
  // Until its last piece has been published.
  void watch(nb::handle_t<Inbox> inbox) { watched_.push_back(nb::borrow(inbox)); }

  // After a step: publishes the new pieces, and if there are any, makes the descriptor readable.
  // Returns the inboxes that it no longer watches.
  std::vector<nb::typed<nb::object, Inbox>> ring();

  // For the event loop: wakes the waiters of the inboxes that it was rung for since the last call.
  void answer();

  // In its place, if the event loop has closed. The garbage collector cannot see an inbox's waiters, so their
  // tasks would keep the engine alive.
  void drop_waiters();

  int fileno() const { return event_.get(); }
  int unanswered() const { return unanswered_; }  // rings

 private:
  EventFd event_;
  std::vector<nb::object> watched_, rung_for_;
  int unanswered_ = 0;
};

}  // namespace expertly::python
