#include "core/parallel.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace expertly {
namespace {

// An exception may not leave an OpenMP region.
class FirstFailure {
 public:
  template <class Work>
  void guard(const Work& work) {
    try {
      work();
    } catch (...) {
      if (!happened_.exchange(true)) exception_ = std::current_exception();
    }
  }

  bool happened() const { return happened_; }

  void rethrow() const {
    if (exception_) std::rethrow_exception(exception_);
  }

 private:
  std::atomic<bool> happened_ = false;
  std::exception_ptr exception_;
};

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count <= 1 || omp_in_parallel()) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  FirstFailure failure;
#pragma omp parallel for schedule(guided)
  for (int64_t index = 0; index < count; ++index) failure.guard([&] { body(index); });
  failure.rethrow();
}

void share_out(int64_t count, int threads, const std::function<void(int64_t, int)>& body) {
  if (count <= 1 || threads == 1) {
    for (int64_t index = 0; index < count; ++index) body(index, 0);
    return;
  }
  // Neighbours stay together: two threads that first touch one huge page would both clear it.
  const int64_t run = std::clamp<int64_t>(count / threads / 8, 1, 16);
  std::atomic<int64_t> next = 0;
  FirstFailure failure;
#pragma omp parallel
  failure.guard([&] {
    const int rank = omp_get_thread_num();
    for (int64_t first = 0; rank < threads && (first = next.fetch_add(run)) < count;) {
      for (int64_t index = first; index < std::min(first + run, count) && !failure.happened(); ++index)
        body(index, rank);
    }
  });
  failure.rethrow();
}

}  // namespace expertly
