#pragma once

#include <array>
#include <mutex>
#include <span>

#include "core/memory.h"
#include "expertly/refit.h"
#include "ops/backend.h"
#include "weights/slots.h"

namespace expertly {

// Carries pieces into their slots, converting on the slots' device. What is not on that device already
// passes through small buffers, a chunk of rows at a time. Each thread takes whole chunks, so none waits for
// another, and a GPU copies and converts some while the next are read. Destruction waits for the device.
class Writer {
 public:
  Writer(Device device, const Backend& backend);

  // These two only queue the work. Of two writes of one piece, the later counts.
  void write(const Write& write, const Weights& to);
  void fill_randomly(const Slot& slot, int index);

  // Does the queued work and waits for it. Then it throws, naming the tensor, if one held a value that no
  // weight may have. Progress is reported on the caller's thread.
  void finish(const Progress& progress = {});

  // At once, and so before any work that is still queued.
  void run(const Job& job) const { backend_.run(job, lanes_[0].stream.get()); }

  // Of a matrix's codes, as if they lay `offset` bytes into a larger one. It waits for the device.
  uint64_t checksum(const Weights& matrix, int64_t offset = 0) const;

  Device device() const { return device_; }

 private:
  static constexpr int kLanes = 2;
  static constexpr int kMaxThreads = 64;
  static constexpr int kMaxBatch = 4096;

  // How rows reach the place where a job reads them.
  enum class Route : uint8_t {
    in_place,
    copied,    // by a GPU's copy engine
    gathered,  // by the host, into its buffer
    random,
  };
  struct QueuedWrite {
    Write write;
    Weights to;
    int id;  // for the alarm: its place in the queue, from 1
    Route route;
    FillRandom noise{};
  };
  // Rows of one order that a thread takes alone: a chunk, or a matrix that has one scale.
  struct Task {
    const QueuedWrite* queued;
    int first, rows, chunk_rows;
    size_t buffer_bytes;

    size_t bytes() const { return size_t{1} * rows * queued->write.cols * size_of(queued->write.dtype); }
  };
  // Neighbouring tasks use different lanes, so that one is converted while the next crosses the bus.
  struct Lane {
    Handle stream;
    Memory staging;
    std::mutex staging_mutex;
  };
  struct Staging {
    std::byte* buffer = nullptr;  // on the host
    std::function<void()> wait_until_free;
  };
  struct Status {
    int alarm;
    float amax[kMaxThreads][kLanes];
    uint64_t checksum;
    QuantizeFp8 batch[kMaxBatch];
  };

  using Report = std::function<void(size_t bytes, int rank)>;

  Route route_of(const Write& write, const Weights& to) const;
  bool uses_buffer(Route route) const;
  std::vector<Task> cut(std::span<const QueuedWrite> pending, size_t share) const;
  static bool joins_batch(const QueuedWrite& queued);
  void launch_batches(std::span<const QueuedWrite> pending, const Report& report);
  void carry_out(std::span<const QueuedWrite> pending, const Report& report);
  void perform_all(std::span<const Task> tasks, int threads, const Report& report);
  void perform(const Task& task, Staging& staging, Lane& lane, float* amax);
  template <class Use>
  void fetch(const QueuedWrite& queued, int first, int rows, Staging& staging, Lane& lane, const Use& use);
  void synchronize() const;
  Status* status() const { return reinterpret_cast<Status*>(status_.data()); }

  Device device_;
  const Runtime& runtime_;
  const Backend& backend_;
  std::vector<QueuedWrite> queue_;
  Handle buffers_;
  size_t buffers_bytes_ = 0;
  std::array<Lane, kLanes> lanes_;
  Memory status_;  // last, so that it goes first: unmapping waits for the device
};

}  // namespace expertly
