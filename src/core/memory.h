#pragma once

#include "core/carver.h"
#include "core/runtime.h"

namespace expertly {

// Zeroed device memory at an address that never changes, even across release() and restore().
class Memory {
 public:
  Memory() = default;
  Memory(Device device, size_t bytes)
      : runtime_(&Runtime::of(device)),
        bytes_(round_up(max<size_t>(bytes, 1), Runtime::kMappingGranule)),
        addresses_(runtime_->reserve(bytes_)) {
    restore();
  }

  std::byte* data() const { return static_cast<std::byte*>(addresses_.get()); }
  size_t size() const { return bytes_; }
  bool resident() const { return pages_ != nullptr; }

  void release() { pages_.reset(); }

  void restore() {
    if (resident()) return;
    // The mapping holds the addresses too, so that it always goes first.
    auto both = std::make_shared<std::pair<Handle, Handle>>(addresses_, runtime_->map(data(), bytes_));
    pages_ = std::move(both);
  }

 private:
  const Runtime* runtime_ = nullptr;
  size_t bytes_ = 0;
  Handle addresses_;
  Handle pages_;
};

}  // namespace expertly
