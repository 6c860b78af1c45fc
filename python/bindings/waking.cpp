#include "waking.h"

#include <Python.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "core/check.h"

namespace expertly::python {
namespace {

void watch(int epoll, int descriptor, uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = descriptor}};
  EX_CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &event) == 0, "cannot watch a file descriptor: {}",
           std::strerror(errno));
}

timespec timespec_of(std::chrono::nanoseconds time) {
  using namespace std::chrono_literals;
  return {.tv_sec = time / 1s, .tv_nsec = (time % 1s).count()};
}

}  // namespace

Descriptor::Descriptor(int result) : descriptor_(result) {
  EX_CHECK(result >= 0, "cannot open a file descriptor: {}", std::strerror(errno));
}

Descriptor::~Descriptor() { close(descriptor_); }

EventFd::EventFd() : descriptor_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {}

void EventFd::set() const { eventfd_write(get(), 1); }

void EventFd::clear() const {
  eventfd_t count = 0;
  eventfd_read(get(), &count);
}

template <class Block>
bool SleepState::sleep_in(const Block& block) {
  asleep_ = true;
  PyThreadState* state = PyEval_SaveThread();
  const bool woken = block();
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // An interpreter that is exiting ends its daemon threads here, and unwinding through nanobind would abort
    // the process. So this one stays, as they all do from Python 3.14 on.
    while (true) pause();
  }
  asleep_ = false;
  return woken;
}

SocketWaiter::SocketWaiter(int socket)
    : socket_(socket),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) {
  watch(epoll_.get(), socket, EPOLLIN | EPOLLEXCLUSIVE);
  watch(epoll_.get(), woken_.get(), EPOLLIN);
  watch(epoll_.get(), timer_.get(), EPOLLIN);
}

bool SocketWaiter::sleep() {
  return state_.sleep_in([&] {
    std::array<epoll_event, 3> events{};
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
    bool in_time = count > 0;
    for (int i = 0; i < count; ++i) {
      if (events[i].data.fd == woken_.get()) woken_.clear();
      if (events[i].data.fd == timer_.get()) in_time = false;
    }
    return in_time;
  });
}

void SocketWaiter::time_out_within(Clock::duration timeout) {
  const Clock::time_point latest = Clock::now() + timeout;
  if (latest - timeout / 2 <= deadline_ && deadline_ <= latest) return;
  deadline_ = latest;
  const itimerspec once{.it_value = timespec_of(deadline_.time_since_epoch())};
  timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &once, nullptr);
}

void SocketWaiter::wake() {
  if (state_.claim_wake()) woken_.set();
}

void SocketWaiter::ignore_socket() const { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket_, nullptr); }

bool Waiter::sleep(Clock::time_point deadline) {
  const auto end = std::chrono::system_clock::now() + (deadline - Clock::now());
  const timespec time = timespec_of(end.time_since_epoch());
  return state_.sleep_in([&] { return sem_timedwait(&woken_, &time) == 0; });
}

void Waiter::wake() {
  if (state_.claim_wake()) sem_post(&woken_);
}

}  // namespace expertly::python
