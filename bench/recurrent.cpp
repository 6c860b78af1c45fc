// Times one layer's delta rule at Qwen3.5-35B-A3B's shape, and with Kimi-Linear's decay by channel.
#include <algorithm>

#include "backends/cuda/recurrent.h"
#include "core/check.h"
#include "gpu_arrays.h"

namespace expertly {
namespace {

constexpr int kHeads = 32, kWidth = 128;
constexpr int kLayers = 8;  // each with its own states, so that none is found in L2

class Bench {
 public:
  Bench(bool by_channel, int sequences, int tokens_each) {
    const int tokens = sequences * tokens_each;
    std::vector<StepSequence> list;
    list.reserve(sequences);
    for (int s = 0; s < sequences; ++s)
      list.push_back({.first_token = s * tokens_each, .tokens = tokens_each, .state = {s + 1, s + 1}});
    constexpr int kPart = kHeads * kWidth;
    const bf16* inputs = arrays_.random(tokens, 5 * kPart);
    const auto part = [&](int index, int step) {
      return HeadColumns{inputs + index * kPart, 5 * kPart, step};
    };
    const float* taps = arrays_.upload(std::vector(size_t{kPart} * kConvolutionTaps, 0.5F));
    op_ = {.key_heads = by_channel ? kHeads : kHeads / 2,
           .heads = kHeads,
           .key_width = kWidth,
           .value_width = kWidth,
           .query = {part(0, kWidth), taps},
           .key = {part(1, kWidth), taps},
           .value = {part(2, kWidth), taps},
           .time_step = part(3, by_channel ? kWidth : 1),
           .decays_by_channel = by_channel,
           .time_bias = arrays_.upload(std::vector(kPart, -3.0F)),
           .a_log = arrays_.upload(std::vector(kHeads, 0.0F)),
           .beta = part(4, 1),
           .tokens = tokens,
           .sequence_count = sequences,
           .decoding = tokens_each == 1 ? sequences : 0,
           .sequences = arrays_.upload(list),
           .y = arrays_.random(tokens, kPart)};
    gate_ = {.tokens = tokens, .heads = kHeads, .width = kWidth, .norm = GateOp::Norm::before};
    gate_.y = op_.y;
    gate_.gate = part(4, kWidth);
    gate_.weight = taps;
    gate_.eps = 1e-6F;
    for (RecurrentOp& layer : layers_) {
      layer = op_;
      layer.states = reinterpret_cast<float*>(arrays_.random((sequences + 1) * kHeads, 2 * kWidth * kWidth));
      layer.past_inputs = arrays_.random((sequences + 1) * kHeads, Convolution::kPast * op_.channels());
    }
    scratch_ = arrays_.allocate(gpu::chunked_scratch_bytes(op_));
  }

  double convolution() {
    return microseconds([&](const RecurrentOp& op) { gpu::convolve_prompts(op, scratch_, stream_.get()); });
  }
  double convolution_and_chunks() {
    return microseconds([&](const RecurrentOp& op) { gpu::recur_by_chunks(op, scratch_, stream_.get()); });
  }
  double gate() {
    return microseconds([&](const RecurrentOp& /*op*/) { gpu::gate(gate_, stream_.get()); });
  }
  double decoding() {
    return microseconds([&](const RecurrentOp& op) { gpu::recur(op, op.decoding, &gate_, stream_.get()); });
  }

 private:
  // For one of the layers.
  double microseconds(const std::function<void(const RecurrentOp&)>& launch) {
    return median_microseconds(stream_.get(), [&] { std::ranges::for_each(layers_, launch); }) / kLayers;
  }

  Runtime& runtime_ = Runtime::of(kGpu);
  Handle entered_ = runtime_.enter();
  Handle stream_ = runtime_.create_stream();
  GpuArrays arrays_{stream_.get()};
  RecurrentOp op_;
  GateOp gate_;
  std::array<RecurrentOp, kLayers> layers_;
  std::byte* scratch_;
};

}  // namespace
}  // namespace expertly

int main() try {
  using namespace expertly;
  fmt::print("{}: microseconds a layer\n", Runtime::of(Device::parse("cuda")).hardware());
  for (const bool by_channel : {false, true}) {
    fmt::print("decay by {}\n", by_channel ? "channel" : "head");
    for (const int tokens : {1024, 8192}) {
      Bench bench(by_channel, 1, tokens);
      const double convolution = bench.convolution();
      fmt::print("  a prompt of {}: convolution {:.1f}, delta rule {:.1f}, gate {:.1f}\n", tokens,
                 convolution, bench.convolution_and_chunks() - convolution, bench.gate());
    }
    for (const int sequences : {1, 8, 16, 64, 256}) {
      const double time = Bench(by_channel, sequences, 1).decoding();
      const double bytes = 2.0 * sizeof(float) * sequences * kHeads * kWidth * kWidth;
      fmt::print("  decoding {}: {:.1f}, which moves the states at {:.2f} TB/s\n", sequences, time,
                 bytes / time / 1e6);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
