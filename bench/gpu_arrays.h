// The arrays that a kernel's benchmark makes on the GPU. They last as long as this does.
#pragma once

#include <vector>

#include "core/memory.h"
#include "ops/backend.h"

namespace expertly {

constexpr Device kGpu{0};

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
