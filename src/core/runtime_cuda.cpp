#include <map>
#include <mutex>

#include "core/check.h"
#include "core/cuda_api.h"
#include "core/runtime.h"

namespace expertly {

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail("CUDA failed in {}: {}", what, cudaGetErrorString(status));
}

void check_cuda(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  EX_DRIVER(cuGetErrorString)(status, &reason);
  fail("CUDA failed in {}: {}", what, reason);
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

class CudaRuntime final : public Runtime {
 public:
  explicit CudaRuntime(int index) : index_(index) {}

  std::string hardware() const override {
    cudaDeviceProp properties{};
    EX_CUDA(cudaGetDeviceProperties(&properties, index_));
    return properties.name;
  }

  MemoryInfo memory() const override {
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
    return {previous, [](CUcontext context) { EX_DRIVER(cuCtxSetCurrent)(context); }};
  }

  Handle reserve(size_t bytes) const override {
    const Handle device = enter();
    CUdeviceptr start = 0;
    EX_CUDA(EX_DRIVER(cuMemAddressReserve)(&start, bytes, 0, 0, 0));
    return {reinterpret_cast<void*>(start), [=](void*) { EX_DRIVER(cuMemAddressFree)(start, bytes); }};
  }

  Handle map(void* address, size_t bytes) const override {
    const Handle device = enter();
    const auto start = reinterpret_cast<CUdeviceptr>(address);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, index_};

    CUmemGenericAllocationHandle pages = 0;
    const CUresult created = EX_DRIVER(cuMemCreate)(&pages, bytes, &properties, 0);
    EX_CHECK(created != CUDA_ERROR_OUT_OF_MEMORY, "out of memory on cuda:{}: {} wanted, {} free", index_,
             human_bytes(bytes), human_bytes(memory().free));
    check_cuda(created, "cuMemCreate");
    const CUresult mapped = EX_DRIVER(cuMemMap)(start, bytes, 0, pages, 0);
    EX_DRIVER(cuMemRelease)(pages);  // the mapping keeps them alive
    check_cuda(mapped, "cuMemMap");

    CUcontext context = nullptr;
    EX_DRIVER(cuCtxGetCurrent)(&context);
    Handle mapping(address, [=](void*) { unmap(context, start, bytes); });
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    EX_CUDA(EX_DRIVER(cuMemSetAccess)(start, bytes, &access, 1));
    zero(address, bytes, cudaStreamPerThread);
    synchronize(cudaStreamPerThread);
    return mapping;
  }

  Handle allocate_host(size_t bytes) const override {
    void* data = nullptr;
    EX_CUDA(cudaMallocHost(&data, bytes));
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
  static cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

  // Unlike cudaFree, cuMemUnmap does not wait for kernels that still read the memory.
  static void unmap(CUcontext context, CUdeviceptr start, size_t bytes) {
    EX_DRIVER(cuCtxPushCurrent)(context);
    if (cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();  // or another call would report it
    EX_DRIVER(cuMemUnmap)(start, bytes);
    EX_DRIVER(cuCtxPopCurrent)(&context);
  }

  int index_;
};

}  // namespace

std::string why_no_gpu(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int version = 0;
    cudaDriverGetVersion(&version);
    return fmt::format("no usable NVIDIA GPU or driver was found ({})",
                       version == 0 ? "no driver is installed" : cudaGetErrorString(status));
  }
  if (index >= count) return fmt::format("this machine has {} GPU(s)", count);
  int major = 0;
  EX_CUDA(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
  return major >= 8 ? ""
                    : fmt::format("it has compute capability {}.x, and the kernels need 8.0 or more", major);
}

Runtime& gpu_runtime(int index) {
  static std::mutex mutex;
  static std::map<int, CudaRuntime> runtimes;
  const std::scoped_lock lock(mutex);
  return runtimes.try_emplace(index, index).first->second;
}

}  // namespace expertly
