#include "weights/parking.h"

#include "core/check.h"
#include "core/host.h"

namespace expertly {
namespace {

// One buffer is pinned while the one before it fills.
constexpr size_t kBufferBytes = size_t{256} << 20;

}  // namespace

void Parking::store(Device device, const Memory& memory) {
  const size_t lacking = memory.size() - min(memory.size(), buffers_.size() * kBufferBytes);
  const size_t free = host_memory().free;
  EX_CHECK(lacking <= free, "not enough host memory to park the weights: they need {} and {} is free",
           human_bytes(lacking), human_bytes(free));
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  try {
    runtime.synchronize_all();
    for (size_t i = 0, at = 0; at < memory.size(); ++i, at += kBufferBytes) {
      const size_t bytes = min(kBufferBytes, memory.size() - at);
      if (i == buffers_.size()) buffers_.push_back(runtime.allocate_host(bytes));
      runtime.copy(buffers_[i].get(), memory.data() + at, bytes, nullptr);
    }
    runtime.synchronize(nullptr);
  } catch (...) {
    clear();  // freeing pinned memory waits for its copies
    throw;
  }
}

void Parking::restore(Device device, Memory& memory) const {
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  memory.restore();
  for (size_t i = 0, at = 0; at < memory.size(); ++i, at += kBufferBytes)
    runtime.copy(memory.data() + at, buffers_[i].get(), min(kBufferBytes, memory.size() - at), nullptr);
  runtime.synchronize(nullptr);
}

}  // namespace expertly
