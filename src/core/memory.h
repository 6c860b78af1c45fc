#pragma once

#include <vector>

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
    if (!resident()) restore_in_parts(bytes_, [](size_t, size_t) {});
  }

  // Calls fill(begin, end) for each part once it is mapped, so that a queued copy hides the mapping of the
  // next. A part is as large as all those before it, since every mapping has a fixed cost too.
  void restore_in_parts(size_t first_bytes, const std::function<void(size_t, size_t)>& fill) {
    if (resident()) return fill(0, bytes_);
    // The mappings hold the addresses too, so that they always go first.
    auto both = std::make_shared<std::pair<Handle, std::vector<Handle>>>(addresses_, std::vector<Handle>{});
    for (size_t begin = 0, end = 0; begin < bytes_; begin = end) {
      end = min(bytes_, max(first_bytes, 2 * begin));
      both->second.push_back(runtime_->map(data() + begin, end - begin));
      fill(begin, end);
    }
    pages_ = std::move(both);
  }

 private:
  const Runtime* runtime_ = nullptr;
  size_t bytes_ = 0;
  Handle addresses_;
  Handle pages_;
};

}  // namespace expertly
