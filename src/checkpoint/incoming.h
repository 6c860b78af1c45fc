#pragma once

#include <memory>
#include <span>

#include "checkpoint/file.h"
#include "expertly/tensor.h"

namespace expertly {

// A tensor on its way into a model: in memory, or in a file.
struct Incoming {
  std::string name;
  Tensor tensor;
  std::shared_ptr<const File> file{};
  size_t offset = 0;

  size_t bytes() const { return tensor.size() * size_of(tensor.dtype); }

  // For small tensors whose values decide something. It must be contiguous.
  std::vector<uint8_t> read() const;
  bool is_all_zero() const;
};

// Throws if a tensor's shape or strides are impossible.
std::vector<Incoming> as_incoming(std::span<const NamedTensor> tensors);

// Whether the tensor's size and packed strides can be worked out in 64 bits. An empty axis counts as 1, or it
// would hide the others.
bool has_possible_shape(const Tensor& tensor);

// The inverse of name_of. An unknown name gives DType::other.
DType dtype_named(std::string_view name);

}  // namespace expertly
