#pragma once

#include "core/common.h"

namespace expertly {

// Cuts one block of memory into arrays. With no block it only measures, so the code that lays memory
// out is also the code that sizes it; its pointers are then not null, but not usable.
class Carver {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Carver(void* block = nullptr) : start_(block ? reinterpret_cast<uintptr_t>(block) : kAlignment) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t address = start_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);
  }

  std::byte* rest() const { return reinterpret_cast<std::byte*>(start_ + used_); }
  size_t used() const { return used_; }

 private:
  uintptr_t start_;
  size_t used_ = 0;
};

// The bytes that Buffers(carver, args...) takes.
template <class Buffers, class... Args>
size_t carved_size(const Args&... args) {
  Carver carver;
  [[maybe_unused]] const Buffers buffers(carver, args...);
  return carver.used();
}

}  // namespace expertly
