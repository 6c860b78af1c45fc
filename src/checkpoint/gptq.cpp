#include "checkpoint/gptq.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"

namespace expertly {
namespace {

constexpr const char* kInstead =
    "Load a symmetric release without it, or the BF16 one with quantize=\"int4\"";

void transpose(Tensor& tensor) {
  if (tensor.shape.size() != 2) return;  // the slot will refuse it
  tensor.strides = {tensor.stride(1), tensor.stride(0)};
  std::swap(tensor.shape[0], tensor.shape[1]);
}

// Packed, the middle code is 8, which GPTQ's first format stores less one. Unpacked, it is 0.
bool is_symmetric(const Incoming& zero_points) {
  const std::vector<uint8_t> bytes = zero_points.read();
  const auto all_are = [&](uint8_t value) { return std::ranges::count(bytes, value) == std::ssize(bytes); };
  if (zero_points.tensor.dtype != DType::i32) return all_are(0);
  return all_are(0x88) || (zero_points.name.ends_with(".qzeros") && all_are(0x77));
}

bool is_in_order(const Incoming& group_indices) {
  if (group_indices.tensor.dtype != DType::i32) return false;
  const std::vector<uint8_t> bytes = group_indices.read();
  std::vector<int32_t> groups(bytes.size() / sizeof(int32_t));
  std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(groups.data()));
  const int64_t width = std::max<int64_t>(std::ranges::count(groups, 0), 1);
  for (int64_t col = 0; col < std::ssize(groups); ++col) {
    if (groups[col] != col / width) return false;
  }
  return true;
}

}  // namespace

void adopt_gptq(Incoming& incoming) {
  const std::string& name = incoming.name;
  if (name.ends_with(".qweight") || name.ends_with(".scales")) {
    transpose(incoming.tensor);
  } else if (name.ends_with(".qzeros") || name.ends_with(".weight_zero_point")) {
    EX_CHECK(is_symmetric(incoming),
             "tensor {} is of asymmetric or not of 4-bit quantisation, which is not supported. {}", name,
             kInstead);
  } else if (name.ends_with(".g_idx") || name.ends_with(".weight_g_idx")) {
    EX_CHECK(is_in_order(incoming), "tensor {} holds an activation order, which is not supported. {}", name,
             kInstead);
  }
}

}  // namespace expertly
