#include "core/parallel.h"

#include <omp.h>

#include <exception>

namespace expertly {

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  std::exception_ptr failure;
#pragma omp parallel for schedule(guided) if (count > 1)
  for (int64_t index = 0; index < count; ++index) {
    try {
      body(index);
    } catch (...) {
#pragma omp critical
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace expertly
