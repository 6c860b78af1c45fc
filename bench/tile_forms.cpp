// Times the experts in each backend and tile form, beside what the cost model picks. The last column is mega
// as a group of one rank, which takes every step of the exchange, with no link to cross.
//
//   tile_forms [SHAPE ...] [FORMAT ...] [TOKENS ...] [situ]
#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>

#include "backends/gpu/backend.h"
#include "core/check.h"
#include "gpu_arrays.h"
#include "ops/encode.h"

namespace expertly {
namespace {

struct LayerShape {
  std::string_view name;
  int hidden, inner, experts, top_k;
};

constexpr LayerShape kShapes[] = {{"deepseek-v2-lite", 2048, 1408, 64, 6},
                                  {"qwen3-30b-a3b", 2048, 768, 128, 8},
                                  {"deepseek-v3", 7168, 2048, 256, 8},
                                  {"mixtral-8x7b", 4096, 14336, 8, 2}};
constexpr hopper::Form kMegaForms[] = {hopper::Form::streaming, hopper::Form::medium};

class Bench {
 public:
  Bench(const LayerShape& shape, const std::string& format_name, const Activation& activation)
      : shape_(shape) {
    const Format format =
        format_name == name_of(Format::mxfp4_fp8) ? Format::mxfp4_fp8 : parse_format(format_name);
    op_ = {random_weights({format, shape.experts, 2, shape.inner, shape.hidden}),
           random_weights({format, shape.experts, 1, shape.hidden, shape.inner}), activation, shape.top_k};
  }

  void report(int tokens) {
    op_.tokens = tokens;
    op_.x = arrays_.random(tokens, shape_.hidden, 1);
    op_.y = arrays_.random(tokens, shape_.hidden, 1);
    op_.weights = arrays_.upload(std::vector<float>(op_.pairs(), 0.1F));
    // Several routings, so that one call's experts are not the next call's L2 hits.
    std::vector<const int*> routings(tokens <= 64 ? 16 : 2);
    for (const int*& ids : routings) ids = arrays_.upload(random_ids(tokens));

    fmt::print("{:16} {:9} {:5}", shape_.name, name_of(op_.up.format), tokens);
    std::vector<std::function<void()>> graphs;
    for (const hopper::Form form : hopper::kForms)
      graphs.push_back(capture(gpu::GpuBackend(gpu::Kernels::of_hopper(form)), routings));
    for (const hopper::Form form : kMegaForms)
      graphs.push_back(capture(gpu::GpuBackend(gpu::Kernels::of_mega(form)), routings));
    graphs.push_back(capture(fastest_gpu_backend(), routings));
    graphs.push_back(capture(mega_backend(), routings, group_of_one(max(tokens, 2))));
    for (const double time : microseconds(graphs))
      fmt::print(" {:10.1f}", time / static_cast<double>(routings.size()));
    fmt::print("\n");
  }

 private:
  Weights random_weights(const Weights& shape) {
    Carver memory(arrays_.allocate(shape.placed_bytes()));
    const Weights weights = place_for(hopper_backend(), shape, memory);
    const Source source{arrays_.random(shape.rows, shape.cols, 0.02F), DType::bf16, shape.cols};
    const float* amax = arrays_.upload(std::vector{0.04F});
    for (int i = 0; i < shape.experts * shape.parts; ++i) {
      hopper_backend().run(encode_job(source, weights.matrix(0, i), amax), stream_.get());
    }
    return weights;
  }

  std::vector<int> random_ids(int tokens) {
    std::vector<int> experts(shape_.experts);
    std::iota(experts.begin(), experts.end(), 0);
    std::vector<int> ids;
    for (int t = 0; t < tokens; ++t)
      std::ranges::sample(experts, std::back_inserter(ids), shape_.top_k, generator_);
    return ids;
  }

  // A real group has room for two tokens at least.
  Peers group_of_one(int tokens) {
    const Mailbox layout = Mailbox::of({1, tokens, shape_.top_k, shape_.hidden});
    const std::vector none(size_t{1} * tokens * shape_.top_k, -1);
    std::byte* mailbox = arrays_.allocate(layout.bytes);
    runtime_.copy(mailbox + layout.ids, none.data(), none.size() * sizeof(int), stream_.get());
    return {.size = 1,
            .experts = shape_.experts,
            .most_tokens = tokens,
            .layout = layout,
            .mailboxes = {mailbox}};
  }

  std::function<void()> capture(const Backend& backend, const std::vector<const int*>& routings,
                                const std::optional<Peers>& peers = {}) {
    MoeOp op{.experts = op_, .peers = peers};
    const auto scratch = std::make_shared<Memory>(kGpu, backend.scratch_bytes(op));
    return [scratch, replay = runtime_.capture(stream_.get(), [&] {
      for (const int* ids : routings) {
        op.experts.ids = ids;
        backend.run(op, {stream_.get(), scratch->data()});
      }
    })] { replay(); };
  }

  double time(const std::function<void()>& graph, int replays) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < replays; ++i) graph();
    runtime_.synchronize(stream_.get());
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
           replays;
  }

  // The close contenders take turns, as the GPU's clock follows the power that it has just drawn.
  std::vector<double> microseconds(const std::vector<std::function<void()>>& graphs) {
    constexpr int kRounds = 5;
    constexpr double kMicrosecondsATurn = 6e3;
    std::vector<double> firsts;
    firsts.reserve(graphs.size());
    for (const auto& graph : graphs) firsts.push_back(min(time(graph, 1), time(graph, 1)));
    std::vector<double> means(graphs.size());
    for (int round = 0; round < kRounds; ++round) {
      for (size_t i = 0; i < graphs.size(); ++i) {
        const bool close = firsts[i] < 1.5 * std::ranges::min(firsts);
        means[i] +=
            (close ? time(graphs[i], 1 + static_cast<int>(kMicrosecondsATurn / firsts[i])) : firsts[i]) /
            kRounds;
      }
    }
    return means;
  }

  LayerShape shape_;
  Runtime& runtime_ = Runtime::of(kGpu);
  Handle entered_ = runtime_.enter();
  Handle stream_ = runtime_.create_stream();
  std::mt19937 generator_;
  GpuArrays arrays_{stream_.get()};
  ExpertsOp op_;
};

}  // namespace
}  // namespace expertly

int main(int argc, char** argv) try {
  using namespace expertly;
  std::vector<LayerShape> shapes;
  std::vector<std::string> formats;
  std::vector<int> token_counts;
  Activation activation = Activation::swiglu();
  for (const std::string& word : std::vector<std::string>(argv + 1, argv + argc)) {
    if (word == "situ") {
      activation = Activation::situ(4, 25);
    } else if (const auto* shape = std::ranges::find(kShapes, word, &LayerShape::name);
               shape != std::end(kShapes)) {
      shapes.push_back(*shape);
    } else if (std::isdigit(word[0])) {
      token_counts.push_back(std::stoi(word));
    } else {
      formats.push_back(word);
    }
  }
  if (shapes.empty()) shapes.assign(std::begin(kShapes), std::end(kShapes));
  if (formats.empty()) formats = {"bf16", "fp8"};
  if (token_counts.empty()) token_counts = {1, 8, 64, 256, 512, 1024, 4096, 16384};

  fmt::print("{}: microseconds a call\n{:32}", Runtime::of(Device::parse("cuda")).hardware(), "");
  for (const hopper::Form form : hopper::kForms) fmt::print(" {:>10}", name_of(form));
  for (const hopper::Form form : kMegaForms) fmt::print(" mega {:.5}", name_of(form));
  fmt::print(" {:>10} {:>10}\n", "chosen", "exchange");
  for (const std::string& format : formats) {
    for (const LayerShape& shape : shapes) {
      Bench bench(shape, format, activation);
      for (const int tokens : token_counts) bench.report(tokens);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
