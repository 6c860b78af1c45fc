#include "weights/parking.h"

#include "core/check.h"
#include "core/host.h"

namespace expertly {
namespace {

// One buffer is pinned while the one before it fills.
constexpr size_t kBufferBytes = size_t{256} << 20;

// Calls queue(stream), and waits for the stream even if that throws, since the buffers may go next. The
// stream is not the default one, which mapping other memory would wait for.
void with_stream(const Runtime& runtime, const std::function<void(Stream)>& queue) {
  const Handle entered = runtime.enter();
  const Handle stream = runtime.create_stream();
  try {
    queue(stream.get());
  } catch (...) {
    runtime.synchronize(stream.get());
    throw;
  }
  runtime.synchronize(stream.get());
}

}  // namespace

void Parking::store(Device device, const Memory& memory) {
  const size_t lacking = memory.size() - min(memory.size(), buffers_.size() * kBufferBytes);
  const size_t free = host_memory().free;
  EX_CHECK(lacking <= free, "not enough host memory to park the weights: they need {} and {} is free",
           human_bytes(lacking), human_bytes(free));
  const Runtime& runtime = Runtime::of(device);
  try {
    with_stream(runtime, [&](Stream stream) {
      runtime.synchronize_all();
      for (size_t i = 0, at = 0; at < memory.size(); ++i, at += kBufferBytes) {
        const size_t bytes = min(kBufferBytes, memory.size() - at);
        if (i == buffers_.size()) buffers_.push_back(runtime.allocate_host(bytes));
        runtime.copy(buffers_[i].get(), memory.data() + at, bytes, stream);
      }
    });
  } catch (...) {
    clear();
    throw;
  }
}

// The driver scrubs memory that has just been freed, which takes a fifth of the copy engines' rate from a
// copy that follows at once. So kernels fetch the weights.
void Parking::restore(Device device, const Backend& backend, Memory& memory,
                      const std::function<void()>& meanwhile) const {
  const Runtime& runtime = Runtime::of(device);
  with_stream(runtime, [&](Stream stream) {
    memory.restore_in_parts(kBufferBytes, [&](size_t begin, size_t end) {
      for (size_t at = begin; at < end; at += kBufferBytes)
        backend.run(
            FetchBytes{memory.data() + at, buffers_[at / kBufferBytes].get(), min(kBufferBytes, end - at)},
            stream);
    });
    meanwhile();
  });
}

}  // namespace expertly
