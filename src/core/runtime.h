// Memory, streams and graphs, with one interface for the CPU and for a GPU.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "expertly/tensor.h"

namespace expertly {

// Gives its resource back when the last copy goes.
using Handle = std::shared_ptr<void>;

class Runtime {
 public:
  struct MemoryInfo {
    size_t free, total;
  };
  static constexpr size_t kMappingGranule = size_t{2} << 20;

  static Runtime& of(Device device);
  virtual ~Runtime() = default;

  virtual std::string hardware() const = 0;
  virtual MemoryInfo memory() const = 0;

  // Makes this the thread's device while the handle lives. The public interface calls it first.
  virtual Handle enter() const = 0;

  // Addresses with nothing behind them, and zeroed memory behind such addresses.
  virtual Handle reserve(size_t bytes) const = 0;
  virtual Handle map(void* address, size_t bytes) const = 0;

  // Host memory that the device copies at full speed, without waiting.
  virtual Handle allocate_host(size_t bytes) const = 0;

  virtual Handle create_stream() const = 0;
  virtual void copy(void* to, const void* from, size_t bytes, Stream stream) const = 0;
  virtual void zero(void* to, size_t bytes, Stream stream) const = 0;
  virtual void synchronize(Stream stream) const = 0;
  virtual void synchronize_all() const = 0;

  // Returns a function that waits for the work that the stream holds now.
  virtual std::function<void()> mark(Stream stream) const = 0;

  // Returns a function that does what `work` does: on a GPU, by launching one graph.
  virtual std::function<void()> capture(Stream stream, const std::function<void()>& work) const = 0;
};

// Defined by runtime_cuda.cpp or, in a build without CUDA, by runtime_no_cuda.cpp.
std::string why_no_gpu(int index);  // empty if that GPU is usable
Runtime& gpu_runtime(int index);

}  // namespace expertly
