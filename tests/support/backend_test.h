// The fixture of the suite that runs on every backend.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "core/memory.h"
#include "ops/backend.h"
#include "support/reference.h"

namespace expertly::testing {

using reference::Vector;

constexpr Format kStoredFormats[] = {Format::bf16,        Format::fp8,        Format::fp8_ue8m0,
                                     Format::fp8_channel, Format::fp8_tensor, Format::nvfp4,
                                     Format::mxfp4,       Format::int4};

// Weights on the device, and what they decode to.
struct TestWeights {
  Weights weights;
  std::vector<reference::Parts> decoded;  // for each expert
};

template <class T>
std::vector<T> cast_to(const Vector& values) {
  std::vector<T> cast;
  cast.reserve(values.size());
  for (const double value : values) cast.push_back(static_cast<T>(static_cast<float>(value)));
  return cast;
}

inline Vector slice(const Vector& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

inline void append(Vector& values, const Vector& more) {
  values.insert(values.end(), more.begin(), more.end());
}

// The parameter is "cpu" or a GPU backend's name, which may be followed by "_" and the tile form to force.
class BackendTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  const Backend& backend() const { return *backend_; }
  const Backend& usual_backend() const;  // with the same bits, and no form forced
  bool rounds_to_fp8(Format format) const { return device_.is_gpu() && takes_fp8_tokens(format); }

  // Normal values that BF16 holds exactly.
  Vector random(size_t count, double deviation = 1);
  int random_int(int low, int high) { return std::uniform_int_distribution(low, high)(generator_); }

  // Device memory that lasts for the test. Every byte starts as `fill`; 0xFF reads as NaN.
  std::byte* allocate(size_t bytes, int fill = 0xFF);

  template <class T>
  T* unwritten(size_t count) {
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    T* to = unwritten<T>(values.size());
    copy(to, values.data(), values.size() * sizeof(T));
    return to;
  }

  template <class T>
  std::vector<T> download(const T* from, size_t count) {
    std::vector<T> values(count);
    copy(values.data(), from, count * sizeof(T));
    return values;
  }

  template <class T>
  Vector read(const T* from, size_t count) {
    Vector values;
    for (const T value : download(from, count)) values.push_back(static_cast<float>(value));
    return values;
  }

  Weights place(const Weights& shape, bool with_bias = false);
  TestWeights decode(const Weights& weights);
  TestWeights encode(const Weights& shape, const Vector& values, const Vector& bias = {});

  // Rows and blocks of rows differ in size, so that a scale in the wrong place shows.
  TestWeights random_weights(const Weights& shape, bool with_bias = false);

  void run(const Op& op, int scratch_fill = 0xFF) {
    backend().run(op, Context{nullptr, allocate(backend().scratch_bytes(op), scratch_fill)});
  }

  // As neighbours in one program, which the backend may fuse.
  void run_together(const std::vector<Op>& ops, const Backend* other = nullptr) {
    const Backend& used = other ? *other : backend();
    size_t bytes = 0;
    for (const Op& op : ops) bytes = max(bytes, used.scratch_bytes(op));
    Program program(allocate(bytes));
    for (const Op& op : ops) program.add(op);
    if (!uses_graphs_) return used.run(program, nullptr);
    const Runtime& runtime = Runtime::of(device_);
    const Handle stream = runtime.create_stream();
    runtime.synchronize_all();
    const auto graph = runtime.capture(stream.get(), [&] { used.run(program, stream.get()); });
    graph();
    runtime.synchronize_all();
  }
  void run_job(const Job& job) { backend().run(job, nullptr); }

  void copy(void* to, const void* from, size_t bytes) const;

  Device device_;
  std::mt19937 generator_{20261225};
  bool uses_graphs_ = false;  // only in a graph are launches sure to overlap

 private:
  const Backend* backend_ = nullptr;
  std::unique_ptr<Backend> forced_;
  Handle entered_;
  std::vector<Handle> allocations_;
};

inline auto backend_name(const ::testing::TestParamInfo<std::string>& info) { return info.param; }

#define EX_ON_EVERY_BACKEND(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("cpu", "cuda", "hopper"), backend_name)

#define EX_ON_EVERY_TILE_FORM(Suite, ...)                                                                \
  INSTANTIATE_TEST_SUITE_P(                                                                              \
      , Suite,                                                                                           \
      ::testing::Values("cpu", "cuda", "cuda_streaming", "cuda_medium", "cuda_large", "hopper",          \
                        "hopper_streaming", "hopper_medium", "hopper_large" __VA_OPT__(, ) __VA_ARGS__), \
      backend_name)

}  // namespace expertly::testing
