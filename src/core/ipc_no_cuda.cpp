#include "core/check.h"
#include "core/ipc.h"

namespace expertly {

IpcMemory IpcMemory::create(Device device, size_t /*bytes*/) {
  fail("cannot share GPU memory: {}", why_no_gpu(device.gpu));
}

IpcMemory IpcMemory::open(const std::string& /*gpu*/, const std::string& /*handle*/) {
  fail("cannot open shared GPU memory: {}", why_no_gpu(0));
}

}  // namespace expertly
