#include "checkpoint/incoming.h"

#include <algorithm>

#include "core/check.h"

namespace expertly {

std::vector<Incoming> as_incoming(std::span<const NamedTensor> tensors) {
  std::vector<Incoming> incoming;
  incoming.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    EX_CHECK(tensor.strides.empty() || tensor.strides.size() == tensor.shape.size(),
             "tensor {} has {} axes and {} strides", name, tensor.shape.size(), tensor.strides.size());
    EX_CHECK(has_possible_shape(tensor), "tensor {} has the impossible shape {}", name, tensor.shape);
    incoming.push_back({name, tensor});
  }
  return incoming;
}

bool has_possible_shape(const Tensor& tensor) {
  constexpr size_t kMaxAxes = 8;
  if (tensor.shape.size() > kMaxAxes) return false;
  int64_t bytes = size_of(tensor.dtype);
  return std::ranges::all_of(tensor.shape, [&](int64_t size) {
    return size >= 0 && !__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes);
  });
}

DType dtype_named(std::string_view name) {
  auto dtype = DType::f32;
  while (dtype != DType::other && name_of(dtype) != name)
    dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
  return dtype;
}

}  // namespace expertly
