#pragma once

#include <cstdint>
#include <functional>

namespace expertly {

// OMP_NUM_THREADS if it is set, else one for each core that the process may use.
int thread_count();

// Runs body(0) to body(count - 1) on all threads, and rethrows the first exception, after which no task is
// begun. Called from a body, it stays on that thread.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

// The same for long tasks, as body(index, rank) on at most `threads` threads. The caller has rank 0.
void share_out(int64_t count, int threads, const std::function<void(int64_t, int)>& body);

}  // namespace expertly
