#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace expertly {
namespace {

// Threads take runs of neighbouring tasks, which shrink so that all finish together.
template <class Body>
void run_tasks(int64_t count, int threads, int64_t longest_run, const Body& body) {
  if (count <= 1 || threads == 1 || omp_in_parallel()) {
    for (int64_t index = 0; index < count; ++index) body(index, 0);
    return;
  }
  alignas(64) std::atomic<int64_t> next = 0;
  alignas(64) std::atomic<bool> failed = false;
  std::exception_ptr failure;  // an exception may not leave an OpenMP region
#pragma omp parallel
  try {
    const int rank = omp_get_thread_num();
    for (int64_t first = next; rank < threads && first < count;) {
      const int64_t end = first + std::clamp<int64_t>((count - first) / threads / 2, 1, longest_run);
      if (!next.compare_exchange_weak(first, end)) continue;
      for (; first < end && !failed; ++first) body(first, rank);
      first = next;
    }
  } catch (...) {
    if (!failed.exchange(true)) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  run_tasks(count, thread_count(), count, [&](int64_t index, int /*rank*/) { body(index); });
}

void share_out(int64_t count, int threads, const std::function<void(int64_t, int)>& body) {
  // Some neighbours stay together: two threads that first touch one huge page would both clear it.
  run_tasks(count, threads, 16, body);
}

}  // namespace expertly
