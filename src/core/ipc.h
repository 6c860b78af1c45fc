// GPU memory that other processes can open, by CUDA IPC.
#pragma once

#include "core/runtime.h"

namespace expertly {

// Defined by ipc_cuda.cpp or, in a build without CUDA, by ipc_no_cuda.cpp.
struct IpcMemory {
  Handle memory;  // frees it in the process that created it, and closes it in others
  size_t bytes = 0;
  Device device;
  std::string gpu;     // the UUID in hexadecimal: a GPU's index differs between processes
  std::string handle;  // in hexadecimal

  static IpcMemory create(Device device, size_t bytes);

  // The size comes from the driver, not from the sender.
  static IpcMemory open(const std::string& gpu, const std::string& handle);

  // For the kernels of `reader`, which may be another GPU than the memory's: in another process, and in this.
  static IpcMemory open_on(Device reader, const std::string& handle);
  void admit(Device reader) const;
};

}  // namespace expertly
