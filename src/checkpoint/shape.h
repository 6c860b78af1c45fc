#pragma once

#include <algorithm>

#include "expertly/tensor.h"

namespace expertly {

// Whether the tensor's size and packed strides can be worked out in 64 bits. An empty axis
// counts as 1, or it would hide the others.
inline bool has_possible_shape(const Tensor& tensor) {
  constexpr size_t kMaxAxes = 8;
  if (tensor.shape.size() > kMaxAxes) return false;
  int64_t bytes = size_of(tensor.dtype);
  return std::ranges::all_of(tensor.shape, [&](int64_t size) {
    return size >= 0 && !__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes);
  });
}

}  // namespace expertly
