// The input describes a layer, and a bucket for it: what a refit's description has become when it reaches
// C++.
#include <algorithm>
#include <cmath>

#include "checkpoint/incoming.h"
#include "checkpoint/json.h"
#include "expertly/moe.h"
#include "harness.h"

namespace expertly::fuzz {
namespace {

constexpr int kExperts = 2, kMaxWidth = 128;
constexpr double kMaxBytes = 1 << 20;

// Each tensor has exactly the memory that it spans, so that ASan sees any read beyond it.
class Bucket {
 public:
  void add(const std::string& name, DType dtype, const Shape& shape, const Shape& strides = {},
           int fill = 0) {
    double before = 0, after = 1, inner = 1;
    for (size_t axis = shape.size(); axis-- > 0;) {
      const auto size = static_cast<double>(shape[axis]);
      const double stride = strides.size() == shape.size() ? static_cast<double>(strides[axis]) : inner;
      (stride < 0 ? before : after) += std::abs(stride) * (size - 1);
      inner *= size;
    }
    if (std::ranges::any_of(shape, [](int64_t size) { return size <= 0; })) before = after = 0;
    if (!((before + after) * size_of(dtype) <= kMaxBytes)) return;
    auto& bytes = memory_.emplace_back(static_cast<size_t>(before + after) * size_of(dtype), fill);
    tensors.push_back(
        {name, {bytes.data() + static_cast<size_t>(before) * size_of(dtype), dtype, shape, {}, strides}});
  }

  std::vector<NamedTensor> tensors;

 private:
  std::vector<std::vector<uint8_t>> memory_;
};

Moe loaded_layer(const Json& input) {
  const int64_t hidden = std::min(input.count("hidden"), kMaxWidth);
  const int64_t inner = std::min(input.count("inner"), kMaxWidth);
  const bool transposed = input.flag("transposed", false);
  Moe moe = create_moe({.num_experts = kExperts,
                        .hidden_size = static_cast<int>(hidden),
                        .intermediate_size = static_cast<int>(inner),
                        .routing = {.top_k = 1},
                        .expert_bias = true,
                        .fused_transposed = transposed,
                        .fused_interleaved = input.flag("interleaved", false)},
                       {.weight_format = parse_format(input.text("format")), .device = "cpu"});
  Bucket zeros;
  const auto add_stack = [&](const std::string& name, int64_t rows, int64_t cols) {
    zeros.add(name, DType::bf16, transposed ? Shape{kExperts, cols, rows} : Shape{kExperts, rows, cols});
    zeros.add(name + "_bias", DType::bf16, {kExperts, rows});
  };
  zeros.add("gate.weight", DType::bf16, {kExperts, hidden});
  add_stack("experts.gate_up_proj", 2 * inner, hidden);
  add_stack("experts.down_proj", hidden, inner);
  moe.load_weights(zeros.tensors);
  return moe;
}

}  // namespace

void run(std::string_view text) {
  const Json input = Json::parse(text, "the input");
  const Json entries = input.object("tensors");
  Bucket bucket;
  for (const std::string& name : entries.keys()) {
    const Json entry = entries.object(name);
    bucket.add(name, dtype_named(entry.text("dtype")), entry.integers("shape"), entry.integers("strides"),
               entry.count("fill", 0x38, 0));
  }

  Moe moe = loaded_layer(input);
  const auto before = moe.checksums();
  Refit refit = moe.refit(input.flag("partial", true));
  bool refused = false;
  try {
    refit.load(bucket.tensors);
  } catch (const Error&) {
    refused = true;
  }
  refit.commit();
  promise(!refused || moe.checksums() == before, "a bucket that is refused changes nothing");
}

}  // namespace expertly::fuzz
