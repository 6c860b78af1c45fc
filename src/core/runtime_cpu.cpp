#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <optional>

#include "core/check.h"
#include "core/parallel.h"
#include "core/runtime.h"

namespace expertly {
namespace {

// The number after `key` in a kernel file; with no key, the file's first number.
std::optional<size_t> read_number(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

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

  MemoryInfo memory() const override {
    const size_t total = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
    MemoryInfo info{read_number("/proc/meminfo", "MemAvailable:").value_or(total >> 10) << 10, total};
    if (const auto limit = read_number("/sys/fs/cgroup/memory.max")) {
      const size_t used = read_number("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
      info = {std::min(info.free, *limit - std::min(used, *limit)), std::min(total, *limit)};
    }
    return info;
  }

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
