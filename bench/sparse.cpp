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

// The last tokens of some equally long sequences, whose pages are shuffled.
class Bench {
 public:
  Bench(const Model& model, int sequences, int length, int tokens_each) : model_(model), length_(length) {
    const Batch batch = lay_out(sequences, tokens_each);
    const int pages = sequences * ceil_div(length, kPageTokens);
    const auto blocks = [&](int width) {
      return BlockCache{batch, arrays_.random(pages * kPageTokens >> model.block_bits, width), width,
                        model.block_bits};
    };
    select_ = {blocks(kIndexWidth),
               model.index_heads,
               model.budget,
               arrays_.random(batch.tokens, model.index_heads * kIndexWidth),
               int64_t{model.index_heads} * kIndexWidth,
               arrays_.random(batch.tokens, model.index_heads),
               model.index_heads,
               reinterpret_cast<int*>(arrays_.allocate(sizeof(int) * batch.tokens * model.budget))};
    attention_ = {{.batch = batch,
                   .cache = {arrays_.random(pages * kPageTokens * model.kv_heads, width()), model.kv_heads,
                             width(), pages},
                   .heads = model.heads,
                   .key_width = model.key_width,
                   .value_column = model.value_column,
                   .value_width = model.value_width,
                   .scale = 0.04F,
                   .window = model.window,
                   .queries = arrays_.random(batch.tokens, model.heads * model.key_width),
                   .y = arrays_.random(batch.tokens, model.heads * model.value_width)},
                  {select_.chosen, model.budget, model.block_bits},
                  model.window > 0 ? blocks(width()) : BlockCache{}};
    scratch_ = arrays_.allocate(max(backend_.scratch_bytes(select_), backend_.scratch_bytes(attention_)));
  }

  void report_prompt() {
    const double choosing = microseconds({select_}), attending = microseconds({attention_});
    const double tokens = select_.keys.batch.tokens;
    const double blocks = (length_ - tokens / 2) / (1 << model_.block_bits);
    fmt::print(
        "  {} tokens ending at {}: choice {:.0f} ({:.0f} TFLOPS), attention {:.0f} ({:.0f} TFLOPS)\n", tokens,
        length_, choosing, 2 * tokens * blocks * model_.index_heads * kIndexWidth / choosing / 1e6, attending,
        2 * tokens * keys() * model_.heads * (model_.key_width + model_.value_width) / attending / 1e6);
  }

  void report_decoding() {
    const double choosing = microseconds({select_}), both = microseconds({select_, attention_});
    const int sequences = select_.keys.batch.tokens;
    const double bytes =
        sizeof(bf16) * sequences *
        (1.0 * (length_ >> model_.block_bits) * kIndexWidth + keys() * model_.kv_heads * width());
    fmt::print("  decoding {} of {}: choice {:.1f}, with attention {:.1f} ({:.2f} TB/s)\n", sequences,
               length_, choosing, both, bytes / both / 1e6);
  }

 private:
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
    return {.tokens = sequences * tokens_each,
            .sequences = sequences,
            .positions = arrays_.upload(positions),
            .token_starts = arrays_.upload(token_starts),
            .page_starts = arrays_.upload(page_starts),
            .pages = arrays_.upload(pages),
            .decoding = tokens_each == 1 ? sequences : 0,
            .prompt_pages = tokens_each == 1 ? 0 : sequences * pages_each,
            .max_length = 1 << 20};
  }

  double microseconds(const std::vector<Op>& ops) {
    const int repeats = select_.keys.batch.decodes() ? 10 : 1;
    Program program(scratch_);
    for (int i = 0; i < repeats; ++i) {
      for (const Op& op : ops) program.add(op);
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
  SelectOp select_;
  SparseAttentionOp attention_;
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
