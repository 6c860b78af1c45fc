// How threads sleep without the GIL, and wake each other. Every call here is made with the GIL.
#pragma once

#include <semaphore.h>

#include <chrono>
#include <optional>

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

// One thread's sleep until a socket is readable, or until `wake`.
//
// Of a socket's sleeping waiters, Linux wakes only the one that was made first. That one must then read all
// that has come, since the others are not told.
class SocketWaiter {
 public:
  explicit SocketWaiter(int socket);

  bool sleep(std::optional<Clock::time_point> deadline);  // false at the deadline, or for a signal
  void wake();                                            // does nothing unless the thread sleeps
  void ignore_socket() const;

 private:
  int socket_;
  Descriptor epoll_;
  EventFd woken_;
  bool asleep_ = false;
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
  bool asleep_ = false;
};

}  // namespace expertly::python
