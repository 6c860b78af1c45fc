// How threads sleep without the GIL, and wake each other. Every call here is made with the GIL.
#pragma once

#include <semaphore.h>

#include <chrono>
#include <utility>

namespace expertly::python {

using Clock = std::chrono::steady_clock;

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int result);  // of a system call, whose failure it throws
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// A descriptor that is readable from `set` until `clear`.
class EventFd {
 public:
  EventFd();

  void set() const;
  void clear() const;
  int get() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

// Whether a thread sleeps, so that it is woken only then, and only once.
class SleepState {
 public:
  template <class Block>
  bool sleep_in(const Block& block);  // calls it without the GIL

  bool claim_wake() { return std::exchange(asleep_, false); }  // true if the caller must wake the thread

 private:
  bool asleep_ = false;
};

// One thread's sleep until a socket is readable, or until `wake`.
//
// Of a socket's sleeping waiters, Linux wakes only the one that was made first. That one must then read all
// that has come, since the others are not told.
class SocketWaiter {
 public:
  explicit SocketWaiter(int socket);

  bool sleep();  // false once it has timed out, or for a signal
  void wake();   // does nothing unless the thread sleeps
  void ignore_socket() const;

  // It may do so after half that time. Setting a timer is slow, and this way most calls keep the last one.
  void time_out_within(Clock::duration timeout);

 private:
  int socket_;
  Descriptor epoll_, timer_;
  Clock::time_point deadline_;  // of the timer
  EventFd woken_;
  SleepState state_;
};

// The same with no socket. It needs no descriptor, so any number of threads may have one.
class Waiter {
 public:
  Waiter() { sem_init(&woken_, 0, 0); }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() { sem_destroy(&woken_); }

  bool sleep(Clock::time_point deadline);
  void wake();

 private:
  sem_t woken_{};
  SleepState state_;
};

}  // namespace expertly::python
