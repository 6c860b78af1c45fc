#pragma once

#include <cstdint>
#include <functional>

namespace expertly {

// OMP_NUM_THREADS if it is set, else one for each core that the process may use.
int thread_count();

// Runs body(0) to body(count - 1) on all threads, and rethrows the first exception.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

}  // namespace expertly
