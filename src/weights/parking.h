#pragma once

#include <vector>

#include "core/memory.h"
#include "ops/backend.h"

namespace expertly {

// A copy of device memory in pinned host memory. Pinning is several times slower than copying, so the
// buffers are kept for the next time.
class Parking {
 public:
  // Each waits for the device. If store() throws, `memory` is unharmed. `meanwhile` runs during the
  // copy, and must not touch `memory`.
  void store(Device device, const Memory& memory);
  void restore(Device device, const Backend& backend, Memory& memory,
               const std::function<void()>& meanwhile) const;

  void clear() { buffers_.clear(); }

 private:
  std::vector<Handle> buffers_;
};

}  // namespace expertly
