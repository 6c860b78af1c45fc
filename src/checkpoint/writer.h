#pragma once

#include <array>

#include "checkpoint/slots.h"
#include "core/memory.h"
#include "ops/backend.h"

namespace expertly {

// Carries pieces into their slots, converting on the slots' device. What is not on that device already
// passes through a small staging buffer, a few rows at a time. Its destruction waits for its work.
class Writer {
 public:
  Writer(Device device, const Backend& backend);

  // Queues the work, in order with the slot's other writes. A value that no weight may have makes
  // finish() return `id`, which must not be 0.
  void write(const Write& write, const Weights& to, int id);
  void fill_randomly(const Slot& slot, uint64_t seed);
  void run(const Job& job) const { backend_.run(job, stream()); }

  // Waits for the queue, and returns the id of a faulty write, or 0.
  int finish();

  Stream stream() const { return lanes_.at(lane_).stream.get(); }

 private:
  // Neighbouring slots use different lanes, so that one is converted while the next crosses the bus.
  static constexpr int kLanes = 2;
  struct Lane {
    Handle stream;
    Memory staging;
  };
  struct HostBuffer {
    Handle memory;
    size_t bytes = 0;
    std::function<void()> wait_until_free;
  };
  struct Cells {
    int alarm;
    std::array<float, kLanes> amax;
  };

  template <class Fetch>
  void encode(const Weights& to, int chunk_rows, Alarm alarm, const Fetch& fetch);
  static Job scale_job(const Write& write, const Source& source, const Weights& to, Alarm alarm);
  Source stage(const Write& write, int first_row, int rows);
  std::byte* staging(size_t bytes);
  HostBuffer& next_host_buffer(size_t bytes);
  Cells* cells() const { return reinterpret_cast<Cells*>(cells_.data()); }

  Device device_;
  const Runtime& runtime_;
  const Backend& backend_;
  std::array<HostBuffer, 3> host_buffers_;
  size_t host_turn_ = 0;
  std::array<Lane, kLanes> lanes_;
  int lane_ = 0;
  Memory cells_;  // last, so that it goes first: unmapping waits for the device
};

}  // namespace expertly
