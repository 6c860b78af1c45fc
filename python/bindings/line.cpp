// The driver's end of the connection on which the first rank reports. The GIL guards it.
//
// One thread wakes for a message, and reads it: a stream's reader if one waits for a token, else the loop if
// it waits, else the thread in `receive`. So a stream's step wakes one thread, and nothing ever stays unread.
#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <list>

#include "bell.h"
#include "events.h"
#include "frames.h"
#include "reports.h"
#include "waking.h"

namespace expertly::python {
namespace {

// After so many rings an event loop may have been closed, which only its listener in Python can tell.
constexpr int kMaxUnanswered = 4;

int forks = 0;  // on the way to this process. Unlike getpid, reading it is no system call.

class Line {
 public:
  explicit Line(int socket) : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0)) {}

  EngineStats stats() const { return stats_; }  // of the last report

  // As Connection.recv_bytes, for the messages that are not reports.
  nb::bytes receive() {
    while (messages_.empty() && !ended_) sleep_and_read(receiver_);
    if (messages_.empty()) {
      if (failure_) std::rethrow_exception(failure_);
      PyErr_SetNone(PyExc_EOFError);
      throw nb::python_error();
    }
    nb::bytes message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

  // For the loop: returns once `take_report` has events, or after a nudge. Meanwhile, events that have a
  // shortcut in `relay` take it as they come, and their readers are woken.
  void wait(EventReader* relay) {
    loop_waits_ = true;
    relay_ = relay;
    for (bool woken = true; woken && unread_.briefs.empty() && !nudged_;) woken = sleep_and_read(loop_);
    relay_ = nullptr;
    loop_waits_ = nudged_ = false;
  }

  void nudge() {
    nudged_ = true;
    loop_.wake();
  }

  // Of all the steps since the last call.
  Report take_report() {
    unread_.stats = stats_;
    return std::exchange(unread_, {});
  }

  // For a stream's reader: returns once the inbox has pieces, by the timeout, or for a signal. Unless the
  // loop waits, it returns at once, since the engine may be paused, or this may be the loop's own thread.
  void wait_for(nb::handle_t<Inbox> owner, double seconds) {
    if (!loop_waits_) return;
    const Inbox& inbox = *nb::inst_ptr<Inbox>(owner);
    const auto timeout = std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(seconds));
    // While reports need the loop anyway, a reader that took them first would only delay them.
    if (relayed_ && !leading_ && forks == forks_) {
      leader_.time_out_within(timeout);
      leading_ = nb::borrow(owner);
      for (bool in_time = true; in_time && inbox.size() == 0;) in_time = sleep_and_read(leader_);
      leading_.reset();
      return;
    }
    const auto deadline = Clock::now() + timeout;
    const auto follower = followers_.emplace(followers_.end(), nb::borrow(owner));
    for (bool in_time = true; in_time && inbox.size() == 0;) in_time = follower->waiter.sleep(deadline);
    followers_.erase(follower);
  }

  // Iterating over the inbox will call `wait_for`, so that an ordinary step needs no Python but the for loop.
  void feed(Inbox& inbox, double seconds) {
    inbox.wait_with([this, alive = nb::find(this), seconds](nb::handle owner) {
      wait_for(nb::handle_t<Inbox>(owner), seconds);
    });
  }

  void wake_readers() {
    if (leading_ && has_pieces(leading_)) leader_.wake();
    for (Follower& follower : followers_) {
      if (has_pieces(follower.inbox)) follower.waiter.wake();
    }
  }

  // Relayed events ring it too.
  void attach(const std::shared_ptr<Bell>& bell) { bells_.push_back(bell); }
  void detach(const std::shared_ptr<Bell>& bell) { std::erase(bells_, bell); }

 private:
  struct Follower {
    nb::object inbox;  // owned, since a fork has this entry without its thread
    Waiter waiter;
  };

  static bool has_pieces(nb::handle inbox) { return nb::inst_ptr<Inbox>(inbox)->size() > 0; }

  // No Python code runs between the two, so neither Ctrl-C nor a finaliser can leave a message unread.
  bool sleep_and_read(SocketWaiter& waiter) {
    const bool woken = waiter.sleep();
    if (!ended_) read();
    return woken;
  }

  void read() {
    try {
      while (const auto message = frames_.next()) {
        if (message->ends_with(kReportMark)) {
          arrived_.assign(*message);
          pass_on(arrived_);
        } else {
          messages_.emplace_back(message->data(), message->size());
          receiver_.wake();
        }
      }
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    if (failure_ || frames_.closed()) end();
  }

  void pass_on(Report& report) {
    stats_ = report.stats;
    if (report.briefs.empty()) return;
    if (relay_ && unread_.briefs.empty()) relay_->take_shortcuts(report);
    relayed_ = report.briefs.empty();
    if (!relayed_) {
      extend(unread_, report);
      return loop_.wake();
    }
    for (const auto& bell : bells_) {
      bell->ring();
      if (bell->unanswered() > kMaxUnanswered) nudge();
    }
    wake_readers();
  }

  // The caller of `receive` tells everybody else.
  void end() {
    ended_ = true;
    leader_.ignore_socket();
    loop_.ignore_socket();
    receiver_.wake();
  }

  Descriptor socket_;
  FrameReader frames_{socket_.get()};
  SocketWaiter leader_{socket_.get()}, loop_{socket_.get()}, receiver_{socket_.get()};  // woken in this order
  int forks_ = forks;
  nb::object leading_;  // the inbox of the reader that sleeps in `leader_`
  std::list<Follower> followers_;
  std::vector<std::shared_ptr<Bell>> bells_;
  EventReader* relay_ = nullptr;  // only while the loop waits, when it has handed out all that it took
  EngineStats stats_{};
  Report arrived_{};  // a member only to keep its memory
  Report unread_{};
  std::deque<nb::bytes> messages_;
  std::exception_ptr failure_;
  bool relayed_ = false;  // all of the last report with events
  bool loop_waits_ = false, nudged_ = false, ended_ = false;
};

}  // namespace

void bind_line(nb::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  nb::class_<Line>(module, "Line")
      .def(nb::init<int>(), nb::arg("socket"))
      .def_prop_ro("stats", &Line::stats)
      .def("receive", &Line::receive)
      .def("wait", &Line::wait, nb::arg("relay").none())
      .def("nudge", &Line::nudge)
      .def("take_report", &Line::take_report)
      .def("wait_for", &Line::wait_for)
      .def("feed", &Line::feed)
      .def("wake_readers", &Line::wake_readers)
      .def("attach", &Line::attach)
      .def("detach", &Line::detach);
}

}  // namespace expertly::python
