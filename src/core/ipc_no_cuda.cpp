#include "core/check.h"
#include "core/ipc.h"

namespace expertly {

IpcMemory IpcMemory::create(Device device, size_t /*bytes*/) {
  fail("cannot share GPU memory: {}", why_no_gpu(device.gpu));
}

IpcMemory IpcMemory::open(const std::string& /*gpu*/, const std::string& handle) {
  return open_on({0}, handle);
}

IpcMemory IpcMemory::open_on(Device reader, const std::string& /*handle*/) {
  fail("cannot open shared GPU memory: {}", why_no_gpu(reader.gpu));
}

void IpcMemory::admit(Device reader) const { open_on(reader, handle); }

}  // namespace expertly
