// Times one layer's sparse attention, with its indexer's choice, at the published models' shapes.
#include <numeric>
#include <random>

#include "core/check.h"
#include "gpu_arrays.h"

namespace expertly {
namespace {

struct Model {
  const char* name;
  int heads, kv_heads, key_width, value_column, value_width;
  int index_heads, block_bits, budget;
  int window = 0;  // with one, attention reads the blocks' own entries
};

constexpr int kIndexWidth = 128;
constexpr Model kModels[] = {{"DeepSeek-V3.2", 128, 1, 576, 0, 512, 64, 0, 2048},
                             {"GLM-5.2", 64, 1, 576, 0, 512, 32, 0, 2048},
                             {"GLM-5.2, 1 of 8 ranks", 8, 1, 576, 0, 512, 32, 0, 2048},
                             {"DeepSeek-V4-Flash", 64, 1, 512, 0, 512, 64, 2, 512, 128},
                             {"Qwen3.8-Flash-Next", 24, 2, 256, 256, 256, 4, 2, 512}};

// The last tokens of some equally long sequences, whose pages are shuffled. Decoding takes several layers in
// turn, so that none finds its entries in L2. As in the engine, they share their buffers.
class Bench {
 public:
  Bench(const Model& model, int sequences, int length, int tokens_each)
      : model_(model), length_(length), batch_(lay_out(sequences, tokens_each)) {
    layers_.push_back(first_layer());
    while (batch_.decodes() && layers_.size() < 5) layers_.push_back(with_new_caches(layers_[0]));
    scratch_ = arrays_.allocate(
        max(backend_.scratch_bytes(layers_[0].select), backend_.scratch_bytes(layers_[0].attention)));
  }

  void report_prompt() {
    const double choosing = microseconds(true, false), attending = microseconds(false, true);
    const double tokens = batch_.tokens;
    const double blocks = (length_ - tokens / 2) / (1 << model_.block_bits);
    fmt::print(
        "  {} tokens ending at {}: choice {:.0f} ({:.0f} TFLOPS), attention {:.0f} ({:.0f} TFLOPS)\n", tokens,
        length_, choosing, 2 * tokens * blocks * model_.index_heads * kIndexWidth / choosing / 1e6, attending,
        2 * tokens * keys() * model_.heads * (model_.key_width + model_.value_width) / attending / 1e6);
  }

  void report_decoding() {
    const double choosing = microseconds(true, false), both = microseconds(true, true);
    const int sequences = batch_.tokens;
    const double bytes =
        sizeof(bf16) * sequences *
        (1.0 * (length_ >> model_.block_bits) * kIndexWidth + keys() * model_.kv_heads * width());
    fmt::print("  decoding {} of {}: choice {:.1f}, with attention {:.1f} ({:.2f} TB/s)\n", sequences,
               length_, choosing, both, bytes / both / 1e6);
  }

 private:
  struct Layer {
    SelectOp select;
    SparseAttentionOp attention;
  };

  int width() const { return max(model_.key_width, model_.value_column + model_.value_width); }
  double keys() const {
    return model_.window > 0 ? model_.budget + model_.window : model_.budget << model_.block_bits;
  }

  Batch lay_out(int sequences, int tokens_each) {
    const int pages_each = ceil_div(length_, kPageTokens);
    std::vector<int> pages(size_t{1} * sequences * pages_each), positions, token_starts{0}, page_starts;
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937(length_));
    for (int s = 0; s < sequences; ++s) {
      for (int position = length_ - tokens_each; position < length_; ++position)
        positions.push_back(position);
      token_starts.push_back((s + 1) * tokens_each);
      page_starts.push_back(s * pages_each);
    }
    Batch batch{.tokens = sequences * tokens_each,
                .sequences = sequences,
                .positions = arrays_.upload(positions),
                .token_starts = arrays_.upload(token_starts),
                .page_starts = arrays_.upload(page_starts),
                .pages = arrays_.upload(pages),
                .decoding = tokens_each == 1 ? sequences : 0,
                .prompt_pages = tokens_each == 1 ? 0 : sequences * pages_each,
                .max_length = 1 << 20};
    batch.note_decoding_lengths(length_, int64_t{length_} * sequences);
    return batch;
  }

  Layer first_layer() {
    const int tokens = batch_.tokens, pages = batch_.sequences * ceil_div(length_, kPageTokens);
    int* chosen = reinterpret_cast<int*>(arrays_.allocate(sizeof(int) * tokens * model_.budget));
    return with_new_caches(
        {{.keys = {batch_, nullptr, kIndexWidth, model_.block_bits},
          .heads = model_.index_heads,
          .budget = model_.budget,
          .queries = arrays_.random(tokens, model_.index_heads * kIndexWidth),
          .query_stride = int64_t{model_.index_heads} * kIndexWidth,
          .weights = arrays_.random(tokens, model_.index_heads),
          .weight_stride = model_.index_heads,
          .chosen = chosen},
         {{.batch = batch_,
           .cache = {nullptr, model_.kv_heads, width(), pages},
           .heads = model_.heads,
           .key_width = model_.key_width,
           .value_column = model_.value_column,
           .value_width = model_.value_width,
           .scale = 0.04F,
           .window = model_.window,
           .queries = arrays_.random(tokens, model_.heads * model_.key_width),
           .y = arrays_.random(tokens, model_.heads * model_.value_width)},
          {chosen, model_.budget, model_.block_bits},
          model_.window > 0 ? BlockCache{batch_, nullptr, width(), model_.block_bits} : BlockCache{}}});
  }

  Layer with_new_caches(Layer layer) {
    KvCache& cache = layer.attention.attention.cache;
    const int tokens = cache.pages * kPageTokens;
    cache.data = arrays_.random(tokens * cache.heads, cache.width);
    for (BlockCache* blocks : {&layer.select.keys, &layer.attention.pooled}) {
      if (blocks->width > 0) blocks->data = arrays_.random(tokens >> blocks->block_bits, blocks->width);
    }
    return layer;
  }

  double microseconds(bool chooses, bool attends) {
    const int repeats = batch_.decodes() ? 20 : 1;
    Program program(scratch_);
    for (int i = 0; i < repeats; ++i) {
      const Layer& layer = layers_[i % layers_.size()];
      if (chooses) program.add(layer.select);
      if (attends) program.add(layer.attention);
    }
    return median_microseconds(stream_.get(), [&] { backend_.run(program, stream_.get()); }) / repeats;
  }

  Model model_;
  int length_;
  Runtime& runtime_ = Runtime::of(kGpu);
  Handle entered_ = runtime_.enter();
  Handle stream_ = runtime_.create_stream();
  const Backend& backend_ = is_hopper(kGpu) ? hopper_backend() : cuda_backend();
  GpuArrays arrays_{stream_.get()};
  Batch batch_;
  std::vector<Layer> layers_;
  std::byte* scratch_;
};

}  // namespace
}  // namespace expertly

int main() try {
  using namespace expertly;
  fmt::print("{}: microseconds a layer\n", Runtime::of(Device::parse("cuda")).hardware());
  for (const Model& model : kModels) {
    fmt::print("{}\n", model.name);
    for (const int length : {8192, 128'000}) Bench(model, 1, length, 4096).report_prompt();
    for (const auto& [sequences, length] : {std::pair{1, 8192}, {1, 1'000'000}, {16, 128'000}})
      Bench(model, sequences, length, 1).report_decoding();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
