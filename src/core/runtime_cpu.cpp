#include <sys/mman.h>

#include <cstring>

#include "core/check.h"
#include "core/host.h"
#include "core/parallel.h"
#include "core/runtime.h"

namespace expertly {
namespace {

void* map_pages(void* address, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap(address, bytes, protection, flags, -1, 0);
}

Handle own_pages(size_t bytes, int protection) {
  void* address = map_pages(nullptr, bytes, protection);
  EX_CHECK(address != MAP_FAILED, "out of memory: the system refused {}", human_bytes(bytes));
  return {address, [bytes](void* start) { munmap(start, bytes); }};
}

class CpuRuntime final : public Runtime {
 public:
  std::string hardware() const override { return fmt::format("CPU, {} threads", thread_count()); }

  MemoryInfo memory() const override { return host_memory(); }

  Handle enter() const override { return {}; }

  Handle reserve(size_t bytes) const override { return own_pages(bytes, PROT_NONE); }

  Handle map(void* address, size_t bytes) const override {
    EX_CHECK(map_pages(address, bytes, PROT_READ | PROT_WRITE) != MAP_FAILED,
             "out of memory: the system refused {}", human_bytes(bytes));
    madvise(address, bytes, MADV_HUGEPAGE);
    return {address, [bytes](void* start) { map_pages(start, bytes, PROT_NONE); }};
  }

  Handle allocate_host(size_t bytes) const override { return own_pages(bytes, PROT_READ | PROT_WRITE); }

  Handle create_stream() const override { return {}; }

  void copy(void* to, const void* from, size_t bytes, Stream /*stream*/) const override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  void zero(void* to, size_t bytes, Stream /*stream*/) const override { std::memset(to, 0, bytes); }

  void synchronize(Stream /*stream*/) const override {}
  void synchronize_all() const override {}

  std::function<void()> mark(Stream /*stream*/) const override {
    return [] {};
  }

  std::function<void()> capture(Stream /*stream*/, const std::function<void()>& work) const override {
    return work;
  }
};

}  // namespace

Runtime& Runtime::of(Device device) {
  static CpuRuntime cpu;
  return device.is_gpu() ? gpu_runtime(device.gpu) : cpu;
}

}  // namespace expertly
