#include "checkpoint/incoming.h"

#include <algorithm>

#include "checkpoint/gptq.h"
#include "core/check.h"
#include "core/runtime.h"

namespace expertly {

std::vector<uint8_t> Incoming::read() const {
  EX_CHECK(tensor.dtype != DType::other, "tensor {} has an unsupported dtype", name);
  EX_CHECK(tensor.contiguous(), "tensor {} must be contiguous", name);
  EX_CHECK(file || tensor.data, "tensor {} has no data", name);
  std::vector<uint8_t> contents(bytes());
  if (file) {
    file->read(offset, contents.size(), contents.data());
    return contents;
  }
  const Runtime& runtime = Runtime::of(tensor.device);
  const Handle entered = runtime.enter();
  runtime.copy(contents.data(), tensor.data, contents.size(), nullptr);
  runtime.synchronize(nullptr);
  return contents;
}

bool Incoming::is_all_zero() const {
  return std::ranges::all_of(read(), [](uint8_t byte) { return byte == 0; });
}

std::vector<Incoming> as_incoming(std::span<const NamedTensor> tensors) {
  std::vector<Incoming> incoming;
  incoming.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    EX_CHECK(tensor.strides.empty() || tensor.strides.size() == tensor.shape.size(),
             "tensor {} has {} axes and {} strides", name, tensor.shape.size(), tensor.strides.size());
    EX_CHECK(has_possible_shape(tensor), "tensor {} has the impossible shape {}", name, tensor.shape);
    adopt_gptq(incoming.emplace_back(Incoming{name, tensor}));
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
