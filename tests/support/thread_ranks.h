// Ranks as the threads of one process, which share one device.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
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

// A rank copies from the others' own buffers. One that fails frees them, so it first ends the meeting, and
// every copy is queued under the meeting's lock.
class ThreadCollective final : public Collective {
 public:
  struct Meeting {
    std::vector<const std::byte*> offers;
    std::mutex mutex;
    std::condition_variable changed;
    int64_t arrivals = 0;
    std::map<std::pair<int, int>, std::deque<Transfer>> sent;  // by sender and receiver
    bool ended = false;

    void end() {
      const std::scoped_lock lock(mutex);
      ended = true;
      changed.notify_all();
    }
  };

  ThreadCollective(Meeting& meeting, int rank, Device device)
      : Collective(rank, static_cast<int>(meeting.offers.size()), device), meeting_(meeting) {}

  void all_gather(const void* from, void* to, size_t bytes, Stream stream) override {
    fetch(from, 0, to, bytes, stream);
  }

  void all_to_all(const void* from, void* to, size_t bytes, Stream stream) override {
    fetch(from, rank * bytes, to, bytes, stream);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Stream stream) override {
    attend(stream, [&](Lock& lock) {
      for (const Transfer& send : sends) meeting_.sent[{rank, send.peer}].push_back(send);
      meeting_.changed.notify_all();
      for (const Transfer& receive : receives) {
        std::deque<Transfer>& queue = meeting_.sent[{receive.peer, rank}];
        wait(lock, [&] { return !queue.empty(); });
        const Transfer send = queue.front();
        EX_CHECK(send.bytes == receive.bytes, "rank {} sent {} bytes, and rank {} expects {}", receive.peer,
                 send.bytes, rank, receive.bytes);
        runtime_.copy(receive.data, send.data, send.bytes, stream);
        synchronize(lock, stream);
        queue.pop_front();
        if (queue.empty()) meeting_.changed.notify_all();
      }
      for (const Transfer& send : sends) wait(lock, [&] { return meeting_.sent[{rank, send.peer}].empty(); });
    });
  }

  bool capturable() const override { return false; }

  // On the host alone: one more stream for each rank could make two share a hardware queue.
  void barrier() {
    Lock lock(meeting_.mutex);
    meet(lock);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void fetch(const void* from, size_t offset, void* to, size_t bytes, Stream stream) {
    attend(stream, [&](Lock& lock) {
      meeting_.offers[rank] = static_cast<const std::byte*>(from);
      meet(lock);
      for (int peer = 0; peer < size; ++peer)
        runtime_.copy(static_cast<std::byte*>(to) + peer * bytes, meeting_.offers[peer] + offset, bytes,
                      stream);
      synchronize(lock, stream);
      meet(lock);
    });
  }

  void attend(Stream stream, const std::function<void(Lock&)>& work) {
    try {
      runtime_.synchronize(stream);
      Lock lock(meeting_.mutex);
      work(lock);
    } catch (...) {
      meeting_.end();
      throw;
    }
  }

  void meet(Lock& lock) {
    const int64_t all = round_up(++meeting_.arrivals, size);
    if (meeting_.arrivals == all) meeting_.changed.notify_all();
    wait(lock, [&] { return meeting_.arrivals >= all; });
  }

  void wait(Lock& lock, const std::function<bool()>& done) {
    EX_CHECK(
        meeting_.changed.wait_for(lock, std::chrono::seconds(20), [&] { return meeting_.ended || done(); }),
        "rank {} waited in vain", rank);
    EX_CHECK(!meeting_.ended, "rank {} has lost another", rank);
  }

  void synchronize(Lock& lock, Stream stream) const {
    lock.unlock();
    runtime_.synchronize(stream);
    lock.lock();
  }

  const Runtime& runtime_ = Runtime::of(device);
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
        meeting.end();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return results;
}

}  // namespace expertly::testing
