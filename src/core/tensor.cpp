#include "expertly/tensor.h"

#include <array>
#include <charconv>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "core/runtime.h"

namespace expertly {

std::string_view name_of(DType dtype) {
  constexpr std::array kNames = {"float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu",
                                 "uint8",   "int8",    "int32",    "int64",         "an unsupported dtype"};
  return kNames.at(static_cast<size_t>(dtype));
}

Device Device::parse(std::string_view text) {
  if (text == "cpu") return {};
  if (text == "auto") return {why_no_gpu(0).empty() ? 0 : -1};

  int index = text == "cuda" ? 0 : -1;
  if (text.starts_with("cuda:")) {
    const std::string_view digits = text.substr(5);
    if (std::from_chars(digits.begin(), digits.end(), index).ptr != digits.end()) index = -1;
  }
  EX_CHECK(index >= 0, "unknown device '{}': use auto, cpu, cuda or cuda:N", text);
  const std::string reason = why_no_gpu(index);
  EX_CHECK(reason.empty(), "cannot use device '{}': {}", text, reason);
  return {index};
}

std::string Device::name() const { return is_gpu() ? fmt::format("cuda:{}", gpu) : "cpu"; }

int64_t Tensor::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

int64_t Tensor::stride(size_t axis) const {
  EX_CHECK(axis < shape.size(), "a tensor of shape {} has no axis {}", shape, axis);
  EX_CHECK(strides.empty() || strides.size() == shape.size(), "a tensor of shape {} has the strides {}",
           shape, strides);
  if (!strides.empty()) return strides[axis];
  int64_t elements = 1;
  for (size_t inner = axis + 1; inner < shape.size(); ++inner) elements *= shape[inner];
  return elements;
}

bool Tensor::contiguous() const {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > 1 && stride(axis) != expected) return size() == 0;
    expected *= shape[axis];
  }
  return true;
}

}  // namespace expertly
