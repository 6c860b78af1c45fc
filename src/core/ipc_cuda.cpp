#include <charconv>
#include <span>

#include "core/check.h"
#include "core/common.h"
#include "core/cuda_api.h"
#include "core/ipc.h"

namespace expertly {
namespace {

template <class Plain>
std::string to_hex(const Plain& value) {
  const std::span bytes(reinterpret_cast<const uint8_t*>(&value), sizeof value);
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

cudaIpcMemHandle_t parse_handle(const std::string& text) {
  cudaIpcMemHandle_t handle{};
  auto* bytes = reinterpret_cast<uint8_t*>(&handle);
  for (size_t i = 0; i < min(sizeof handle, text.size() / 2); ++i)
    std::from_chars(&text[2 * i], &text[2 * i + 2], bytes[i], 16);
  EX_CHECK(to_hex(handle) == text, "a CUDA IPC handle must be {} hexadecimal digits", 2 * sizeof handle);
  return handle;
}

std::string uuid_of(int index) {
  CUdevice device = 0;
  CUuuid uuid{};
  EX_CUDA(EX_DRIVER(cuDeviceGet)(&device, index));
  EX_CUDA(EX_DRIVER(cuDeviceGetUuid)(&uuid, device));
  return to_hex(uuid);
}

Device find_gpu(const std::string& uuid) {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) fail("cannot open shared GPU memory: {}", why_no_gpu(0));
  for (int index = 0; index < count; ++index) {
    if (uuid_of(index) == uuid) return {index};
  }
  fail("cannot open shared GPU memory: it is on GPU {}, which this process does not see", uuid);
}

}  // namespace

IpcMemory IpcMemory::create(Device device, size_t bytes) {
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  // A smaller allocation would share its block with others, and the handle would expose them.
  bytes = round_up(bytes, Runtime::kMappingGranule);
  void* address = nullptr;
  EX_CHECK(bytes <= runtime.memory().free, "out of memory on {}: {} wanted, {} free", device.name(),
           human_bytes(bytes), human_bytes(runtime.memory().free));
  EX_CUDA(cudaMalloc(&address, bytes));
  const Handle memory(address, cudaFree);
  cudaIpcMemHandle_t handle{};
  EX_CUDA(cudaIpcGetMemHandle(&handle, address));
  return {memory, bytes, device, uuid_of(device.gpu), to_hex(handle)};
}

IpcMemory IpcMemory::open(const std::string& gpu, const std::string& handle) {
  parse_handle(handle);  // a bad one is named even where there is no GPU
  return open_on(find_gpu(gpu), handle);
}

IpcMemory IpcMemory::open_on(Device reader, const std::string& handle) {
  const Handle entered = Runtime::of(reader).enter();
  void* address = nullptr;
  const cudaError_t status =
      cudaIpcOpenMemHandle(&address, parse_handle(handle), cudaIpcMemLazyEnablePeerAccess);
  if (status != cudaSuccess) {  // the handle's fault, and not the device's
    cudaGetLastError();
    fail("CUDA failed in opening shared GPU memory (its sender must be alive, and must still hold it): {}",
         cudaGetErrorString(status));
  }
  CUcontext context = nullptr;
  EX_DRIVER(cuCtxGetCurrent)(&context);
  // The look-ups can throw, which a deleter must not.
  const Handle memory(address, [context, push = EX_DRIVER(cuCtxPushCurrent),
                                pop = EX_DRIVER(cuCtxPopCurrent)](void* opened) mutable {
    push(context);
    cudaIpcCloseMemHandle(opened);
    pop(&context);
  });

  const auto start = reinterpret_cast<CUdeviceptr>(address);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  EX_CUDA(EX_DRIVER(cuMemGetAddressRange)(&base, &bytes, start));
  return {memory, base + bytes - start, reader, uuid_of(reader.gpu), handle};
}

void IpcMemory::admit(Device reader) const {
  if (reader == device) return;
  const Handle entered = Runtime::of(reader).enter();
  const cudaError_t status = cudaDeviceEnablePeerAccess(device.gpu, 0);
  if (status == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
  } else {
    check_cuda(status, "enabling peer access");
  }
}

}  // namespace expertly
