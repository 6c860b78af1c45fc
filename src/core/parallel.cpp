// A loop never waits for a thread to arrive, only for those that hold some of its tasks. So a worker that has
// lost its core to another process costs its share of the speed and no more, where OpenMP's barrier stalls.
#include "core/parallel.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <exception>
#include <memory>
#include <thread>

#include "core/host.h"

namespace expertly {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxThreads = 1024;

// Longer than the gaps between a step's loops, and far shorter than a scheduler's time slice.
constexpr auto kSpinTime = 200us;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A word to wait on. Not std::atomic::wait, which yields the core whoever waits.
struct alignas(64) Futex {
  std::atomic<uint32_t> value = 0;
  std::atomic<int> sleepers = 0;

  // Spins, and then sleeps. A polite waiter lets any other thread of its core go first.
  uint32_t await_change(uint32_t seen, bool polite) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < 128; ++i, relax()) {
        if (const uint32_t now = value; now != seen) return now;
      }
      if (polite) std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    ++sleepers;
    while (value == seen) syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
    --sleepers;
    return value;
  }

  void wake() {
    if (sleepers > 0) syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
  }
};

thread_local bool in_loop = false;

template <class Task>
class Loop {
 public:
  Loop(int64_t count, int threads, int64_t longest_run, const Task& task)
      : count_(count), longest_run_(longest_run), threads_(threads), task_(task) {}

  // Threads take runs of neighbouring tasks, which shrink so that all finish together.
  void operator()(int rank) noexcept {
    in_loop = true;
    try {
      for (int64_t first = next_; rank < threads_ && first < count_;) {
        const int64_t end = first + std::clamp<int64_t>((count_ - first) / threads_ / 2, 1, longest_run_);
        if (!next_.compare_exchange_weak(first, end)) continue;
        for (; first < end && !failed_; ++first) task_(first, rank);
        first = next_;
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    in_loop = false;
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  int64_t count_, longest_run_;
  int threads_;
  const Task& task_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  alignas(64) std::atomic<int64_t> next_ = 0;
};

// The workers of one calling thread. Nobody joins them, so a forked child can drop a pool that has none left.
class Pool {
 public:
  static Pool& of_this_thread() {
    static thread_local std::unique_ptr<Pool> pool;
    // Only the thread that forks lives on in the child, and the handler runs on it.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { pool.reset(); });
    if (!pool) pool = std::make_unique<Pool>();
    return *pool;
  }

  Pool() {
    try {
      for (int rank = 1; rank < thread_count(); ++rank) std::thread(serve, shared_, rank).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer workers do the same work
    }
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  ~Pool() {
    shared_->ended = true;
    shared_->epoch.value += 2;
    shared_->epoch.wake();
  }

  // Calls work(0) here, and work(rank) on each worker that turns up before that returns.
  void run(const std::function<void(int)>& work) const {
    Shared& shared = *shared_;
    shared.work = &work;
    ++shared.epoch.value;
    shared.epoch.wake();
    work(0);
    ++shared.epoch.value;
    for (uint32_t left = shared.inside.value; left > 0;) left = shared.inside.await_change(left, false);
  }

 private:
  struct Shared {
    Futex epoch;   // odd while workers may enter
    Futex inside;  // how many have
    const std::function<void(int)>* work = nullptr;
    std::atomic<bool> ended = false;
  };

  static void serve(const std::shared_ptr<Shared>& shared, int rank) {
    for (uint32_t epoch = 0; !shared->ended;) {
      epoch = shared->epoch.await_change(epoch, true);
      if (epoch % 2 == 0) continue;
      ++shared->inside.value;
      // Either this sees that the loop has closed, or its caller sees this thread inside.
      if (shared->epoch.value == epoch) (*shared->work)(rank);
      if (--shared->inside.value == 0) shared->inside.wake();
    }
  }

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

template <class Task>
void run_tasks(int64_t count, int threads, int64_t longest_run, const Task& task) {
  if (count <= 1 || threads == 1 || in_loop) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  Loop loop(count, threads, longest_run, task);
  Pool::of_this_thread().run(std::ref(loop));
  loop.rethrow();
}

}  // namespace

int thread_count() {
  static const int count = [] {
    const char* setting = std::getenv("OMP_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe)
    const int64_t wanted = setting ? std::strtol(setting, nullptr, 10) : 0;
    return static_cast<int>(std::min<int64_t>(wanted > 0 ? wanted : host_cores(), kMaxThreads));
  }();
  return count;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  run_tasks(count, thread_count(), count, [&](int64_t index, int /*rank*/) { body(index); });
}

void share_out(int64_t count, int threads, const std::function<void(int64_t, int)>& body) {
  // Some neighbours stay together: two threads that first touch one huge page would both clear it.
  run_tasks(count, threads, 16, body);
}

}  // namespace expertly
