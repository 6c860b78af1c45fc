#include "core/parallel.h"

#include <gmock/gmock.h>

#include <atomic>
#include <thread>
#include <vector>

#include "core/check.h"

namespace expertly::testing {
namespace {

TEST(Parallel, RunsEachTaskOnceAtAnyDepth) {
  for (const int64_t count : {0, 1, 2, 3, 17, 1000}) {
    std::vector<std::atomic<int>> runs(3 * count);
    parallel_for(count, [&](int64_t i) { parallel_for(3, [&](int64_t j) { ++runs[3 * i + j]; }); });
    for (const std::atomic<int>& times : runs) ASSERT_EQ(times, 1) << count << " tasks";
  }
}

TEST(Parallel, KeepsToItsThreadsAndGivesTheCallerRankZero) {
  const std::thread::id caller = std::this_thread::get_id();
  for (const int threads : {1, 2, 100}) {
    std::atomic<int64_t> total = 0;
    share_out(1000, threads, [&](int64_t i, int rank) {
      total += i;
      EXPECT_LT(rank, threads);
      EXPECT_EQ(rank == 0, std::this_thread::get_id() == caller);
    });
    EXPECT_EQ(total, 999 * 1000 / 2);
  }
}

TEST(Parallel, ServesSeveralCallersWhoseWorkersSleepAndWake) {
  std::vector<std::jthread> callers;
  callers.reserve(3);
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([] {
      std::vector<int> counts(16);
      for (int round = 0; round < 2000; ++round) {
        parallel_for(std::ssize(counts), [&](int64_t i) { ++counts[i]; });
        if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      EXPECT_THAT(counts, ::testing::Each(2000));
    });
  }
}

TEST(Parallel, RethrowsFromAnyThread) {
  for (const int64_t failing : {0, 500, 999}) {
    const auto run = [&] { parallel_for(1000, [&](int64_t i) { EX_CHECK(i != failing, "task {}", i); }); };
    EXPECT_THAT(run, ::testing::ThrowsMessage<Error>(fmt::format("task {}", failing)));
  }
}

}  // namespace
}  // namespace expertly::testing
