// Views of memory that someone else owns, and the devices that hold it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace expertly {

enum class DType : uint8_t { f32, f16, bf16, e4m3, e8m0, u8, i8, i32, i64, other };

std::string_view name_of(DType dtype);

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

struct Device {
  int gpu = -1;  // the CUDA device's index, or -1 for the CPU

  // "cpu", "cuda", "cuda:N", or "auto": the first GPU that this build can use, else the CPU.
  static Device parse(std::string_view text);

  bool is_gpu() const { return gpu >= 0; }
  std::string name() const;
  bool operator==(const Device&) const = default;
};

// A cudaStream_t. Null is CUDA's default stream; the CPU ignores it.
using Stream = void*;

using Shape = std::vector<int64_t>;

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  Shape shape;
  Device device{};
  Shape strides{};  // in elements; empty means row-major with no gaps

  int64_t size() const;
  int64_t stride(size_t axis) const;
  bool contiguous() const;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

}  // namespace expertly
