// Ranks as the threads of one process, which share one device.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/check.h"
#include "core/runtime.h"
#include "expertly/collective.h"

namespace expertly::testing {

// Kernels that wait for each other must really run side by side: so streams may not share a hardware queue,
// and no kernel may be loaded while another runs. CUDA reads these as it starts.
inline const bool kRanksRunSideBySide =
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0) == 0 && setenv("CUDA_MODULE_LOADING", "EAGER", 0) == 0;

class ThreadCollective final : public Collective {
 public:
  struct Meeting {
    std::vector<const std::byte*> offers;
    std::mutex mutex;
    std::condition_variable changed;
    int64_t arrivals = 0;
  };

  ThreadCollective(Meeting& meeting, int rank, Device device)
      : Collective(rank, static_cast<int>(meeting.offers.size()), device), meeting_(meeting) {}

  void all_gather(const void* from, void* to, size_t bytes, Stream stream) override {
    fetch(from, 0, to, bytes, stream);
  }

  void all_to_all(const void* from, void* to, size_t bytes, Stream stream) override {
    fetch(from, rank * bytes, to, bytes, stream);
  }

  bool capturable() const override { return false; }

 private:
  void fetch(const void* from, size_t offset, void* to, size_t bytes, Stream stream) {
    const Runtime& runtime = Runtime::of(device);
    meeting_.offers[rank] = static_cast<const std::byte*>(from);
    meet(stream);
    for (int peer = 0; peer < size; ++peer)
      runtime.copy(static_cast<std::byte*>(to) + peer * bytes, meeting_.offers[peer] + offset, bytes, stream);
    meet(stream);
  }

  void meet(Stream stream) {
    Runtime::of(device).synchronize(stream);
    std::unique_lock lock(meeting_.mutex);
    const int64_t all = round_up(++meeting_.arrivals, size);
    if (meeting_.arrivals == all) meeting_.changed.notify_all();
    const bool met =
        meeting_.changed.wait_for(lock, std::chrono::seconds(20), [&] { return meeting_.arrivals >= all; });
    EX_CHECK(met, "rank {} waited in vain", rank);
  }

  Meeting& meeting_;
};

// What work(collective) returns on each rank.
template <class Work>
auto on_ranks(int size, Device device, const Work& work) {
  ThreadCollective::Meeting meeting{std::vector<const std::byte*>(size)};
  std::vector<decltype(work(std::shared_ptr<Collective>()))> results(size);
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        const Handle entered = Runtime::of(device).enter();
        results[rank] = work(std::make_shared<ThreadCollective>(meeting, rank, device));
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return results;
}

}  // namespace expertly::testing
