// What the kernels' benchmarks share.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <vector>

#include "core/memory.h"
#include "ops/backend.h"

namespace expertly {

constexpr Device kGpu{0};

// Of 15 runs of a graph of what `enqueue` launches.
inline double median_microseconds(Stream stream, const std::function<void()>& enqueue) {
  Runtime& runtime = Runtime::of(kGpu);
  const auto graph = runtime.capture(stream, enqueue);
  std::array<double, 15> times{};
  for (double& time : times) {
    runtime.synchronize(stream);
    const auto start = std::chrono::steady_clock::now();
    graph();
    runtime.synchronize(stream);
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// The arrays last as long as this does.
class GpuArrays {
 public:
  explicit GpuArrays(Stream stream) : stream_(stream) {}

  std::byte* allocate(size_t bytes) { return memory_.emplace_back(kGpu, bytes).data(); }

  template <class T>
  const T* upload(const std::vector<T>& values) {
    std::byte* to = allocate(values.size() * sizeof(T));
    Runtime::of(kGpu).copy(to, values.data(), values.size() * sizeof(T), stream_);
    return reinterpret_cast<const T*>(to);
  }

  bf16* random(int rows, int cols, float deviation = 1) {
    auto* values = reinterpret_cast<bf16*>(allocate(sizeof(bf16) * rows * cols));
    cuda_backend().run(FillRandom{values, rows, cols, 0, deviation, memory_.size()}, stream_);
    return values;
  }

 private:
  Stream stream_;
  std::vector<Memory> memory_;
};

}  // namespace expertly
