#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "core/check.h"
#include "core/common.h"
#include "core/cuda_api.h"
#include "core/devices.h"
#include "core/host.h"
#include "core/parallel.h"
#include "core/runtime.h"

namespace expertly {

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  EX_CHECK(status != cudaErrorMemoryAllocation, "out of memory in {}", what);
  fail_device("CUDA failed in {}: {}", what, cudaGetErrorString(status));
}

void check_cuda(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  EX_CHECK(status != CUDA_ERROR_OUT_OF_MEMORY, "out of memory in {}", what);
  const char* reason = "unknown error";
  EX_DRIVER(cuGetErrorString)(status, &reason);
  fail_device("CUDA failed in {}: {}", what, reason);
}

void* driver_symbol(const char* name) {
  void* symbol = nullptr;
  EX_CUDA(cudaGetDriverEntryPointByVersion(name, &symbol, 12000, cudaEnableDefault, nullptr));
  EX_CHECK(symbol, "the CUDA driver is too old: it lacks {}", name);
  return symbol;
}

int multiprocessor_count() {
  int device = 0;
  int count = 0;
  EX_CUDA(cudaGetDevice(&device));
  EX_CUDA(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

namespace {

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  EX_CUDA(cudaDeviceGetAttribute(&value, which, index));
  return value;
}

// The newest CUDA that the driver runs, or 0 if there is no driver.
int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

std::string version_name(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string why_no_driver(cudaError_t status) {
  const int version = driver_version();
  if (version == 0) return "no driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return fmt::format(
      "the driver supports CUDA {0}, and Expertly was built with CUDA {1}: update the driver, or build with "
      "CUDA {0}",
      version_name(version), version_name(CUDART_VERSION));
}

// Weights and the cache keep their addresses through sleep, which takes cuMemMap.
bool has_virtual_memory(int index) {
  CUdevice device = 0;
  int supported = 0;
  EX_CUDA(EX_DRIVER(cuDeviceGet)(&device, index));
  EX_CUDA(EX_DRIVER(cuDeviceGetAttribute)(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                                          device));
  return supported != 0;
}

// Looking up one of the driver's functions can throw, so each deleter's are looked up before it is made.
class CudaRuntime final : public Runtime {
 public:
  explicit CudaRuntime(int index) : index_(index) {}

  std::string hardware() const override {
    cudaDeviceProp properties{};
    EX_CUDA(cudaGetDeviceProperties(&properties, index_));
    return properties.name;
  }

  MemoryInfo memory() const override {
    // An integrated GPU shares the system's memory, whose page cache cudaMemGetInfo counts as used.
    if (attribute(cudaDevAttrIntegrated, index_) != 0) return host_memory();
    const Handle device = enter();
    MemoryInfo info{};
    EX_CUDA(cudaMemGetInfo(&info.free, &info.total));
    return info;
  }

  // Restores the context, not the index: cudaSetDevice(0) would create one on a GPU that nobody uses.
  Handle enter() const override {
    CUcontext previous = nullptr;
    EX_CUDA(EX_DRIVER(cuCtxGetCurrent)(&previous));
    EX_CUDA(cudaSetDevice(index_));
    if (!previous) return {};
    return {previous, EX_DRIVER(cuCtxSetCurrent)};
  }

  Handle reserve(size_t bytes) const override {
    const Handle device = enter();
    const auto address_free = EX_DRIVER(cuMemAddressFree);
    CUdeviceptr start = 0;
    EX_CUDA(EX_DRIVER(cuMemAddressReserve)(&start, bytes, 0, 0, 0));
    return {reinterpret_cast<void*>(start), [=](void*) { address_free(start, bytes); }};
  }

  Handle map(void* address, size_t bytes) const override {
    const Handle device = enter();
    const auto start = reinterpret_cast<CUdeviceptr>(address);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, index_};

    const auto unmap = unmapper(start, bytes);
    CUmemGenericAllocationHandle pages = 0;
    const CUresult created = EX_DRIVER(cuMemCreate)(&pages, bytes, &properties, 0);
    EX_CHECK(created != CUDA_ERROR_OUT_OF_MEMORY, "out of memory on cuda:{}: {} wanted, {} free", index_,
             human_bytes(bytes), human_bytes(memory().free));
    check_cuda(created, "cuMemCreate");
    const CUresult mapped = EX_DRIVER(cuMemMap)(start, bytes, 0, pages, 0);
    EX_DRIVER(cuMemRelease)(pages);  // the mapping keeps them alive
    check_cuda(mapped, "cuMemMap");

    Handle mapping(address, unmap);
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    EX_CUDA(EX_DRIVER(cuMemSetAccess)(start, bytes, &access, 1));
    zero(address, bytes, cudaStreamPerThread);
    synchronize(cudaStreamPerThread);
    return mapping;
  }

  Handle allocate_host(size_t bytes) const override {
    // Kernels read this memory by the host's pointers.
    if (bytes >= kLargeHostBytes && attribute(cudaDevAttrCanUseHostPointerForRegisteredMem, index_))
      return pin_own_pages(bytes);
    void* data = nullptr;
    check_cuda(cudaMallocHost(&data, bytes), "pinning host memory");
    return {data, cudaFreeHost};
  }

  Handle create_stream() const override {
    cudaStream_t stream = nullptr;
    EX_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return {stream, cudaStreamDestroy};
  }

  void copy(void* to, const void* from, size_t bytes, Stream stream) const override {
    if (bytes > 0) EX_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)));
  }

  void zero(void* to, size_t bytes, Stream stream) const override {
    EX_CUDA(cudaMemsetAsync(to, 0, bytes, native(stream)));
  }

  void synchronize(Stream stream) const override { EX_CUDA(cudaStreamSynchronize(native(stream))); }

  void synchronize_all() const override { EX_CUDA(cudaDeviceSynchronize()); }

  std::function<void()> mark(Stream stream) const override {
    cudaEvent_t event = nullptr;
    EX_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
    EX_CUDA(cudaEventRecord(event, native(stream)));
    return [owner] { EX_CUDA(cudaEventSynchronize(owner.get())); };
  }

  std::function<void()> capture(Stream stream, const std::function<void()>& work) const override {
    cudaGraph_t graph = nullptr;
    EX_CUDA(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeThreadLocal));
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(native(stream), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    EX_CUDA(cudaStreamEndCapture(native(stream), &graph));
    const std::shared_ptr<CUgraph_st> recorded(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    EX_CUDA(cudaGraphInstantiate(&executable, graph, 0));
    const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
    return [owner, stream] { EX_CUDA(cudaGraphLaunch(owner.get(), native(stream))); };
  }

 private:
  static constexpr size_t kLargeHostBytes = size_t{256} << 20;

  // cudaMallocHost faults its pages in on one thread, which took 27 s for 29 GiB beside an H100.
  static Handle pin_own_pages(size_t bytes) {
    const Handle pages = Runtime::of({}).allocate_host(bytes);
    auto* data = static_cast<std::byte*>(pages.get());
    madvise(data, bytes, MADV_HUGEPAGE);
    parallel_for(static_cast<int64_t>(ceil_div(bytes, kMappingGranule)), [&](int64_t piece) {
      const size_t at = piece * kMappingGranule;
      std::memset(data + at, 0, min(kMappingGranule, bytes - at));
    });
    check_cuda(cudaHostRegister(data, bytes, cudaHostRegisterDefault), "pinning host memory");
    return {data, [pages](void* start) { cudaHostUnregister(start); }};
  }

  static cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

  // Unlike cudaFree, cuMemUnmap does not wait for kernels that still read the memory.
  static std::function<void(void*)> unmapper(CUdeviceptr start, size_t bytes) {
    CUcontext context = nullptr;
    EX_DRIVER(cuCtxGetCurrent)(&context);
    return [=, push = EX_DRIVER(cuCtxPushCurrent), unmap = EX_DRIVER(cuMemUnmap),
            pop = EX_DRIVER(cuCtxPopCurrent)](void*) mutable {
      push(context);
      if (cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();  // or another call would report it
      unmap(start, bytes);
      pop(&context);
    };
  }

  int index_;
};

}  // namespace

std::string why_no_gpu(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return fmt::format("no usable NVIDIA GPU or driver was found ({})", why_no_driver(status));
  }
  if (index >= count) return fmt::format("this machine has {} GPU(s)", count);
  if (const int major = attribute(cudaDevAttrComputeCapabilityMajor, index); major < 8)
    return fmt::format("it has compute capability {}.x, and the kernels need 8.0 or more", major);
  if (has_virtual_memory(index)) return {};
  return "it lacks CUDA's virtual memory management; on a vGPU, ask for unified memory to be enabled";
}

std::string why_gpu_is_passed_over() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();
  const bool none = status == cudaErrorNoDevice || status == cudaErrorStubLibrary || driver_version() == 0;
  return none ? "" : why_no_gpu(0);
}

Runtime& gpu_runtime(int index) {
  static std::mutex mutex;
  static std::map<int, CudaRuntime> runtimes;
  const std::scoped_lock lock(mutex);
  return runtimes.try_emplace(index, index).first->second;
}

}  // namespace expertly
