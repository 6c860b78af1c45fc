#pragma once

#include "config/model_spec.h"
#include "ranks/ranks.h"
#include "weights/format_chooser.h"
#include "weights/slots.h"

namespace expertly {

// The rows or the columns of a checkpoint's matrix that one rank holds. By default that is all of it.
struct Shard {
  enum class Axis : uint8_t { none, rows, cols };

  Axis axis = Axis::none;
  int first = 0, total = 0;

  // `own` is the rank's share of `items`, such as heads, that each take `width` rows or columns.
  static Shard of(Axis axis, const Share& own, int items, int width = 1) {
    return own.parts == 1 ? Shard{} : Shard{axis, own.first * width, items * width};
  }
};

struct Module {
  std::string name;
  int rows;  // that this rank holds
  bool bias = false;
  Shard shard{};
  bool precise = false;  // side_by_side quantises it only if it is stored so
  bool bare = false;     // its tensor's name has no ".weight"

  static Module by_rows(std::string name, const Share& own, int items, int width, bool bias = false) {
    return {std::move(name), own.count * width, bias, Shard::of(Shard::Axis::rows, own, items, width)};
  }

  // A matrix of several sections, such as q, k and v, that each have `width` rows for every item. A rank's
  // parts of them lie side by side.
  static std::vector<Module> by_sections(const std::string& name, const Share& own, int items,
                                         std::initializer_list<int> widths, bool bias = false);

  Module kept_precise() const { return {name, rows, bias, shard, true}; }
};

// Modules with one input, whose outputs lie side by side. Neighbours of one format share a product.
struct SideBySide {
  std::vector<std::pair<Weights, int>> products;  // each with its first column
  std::vector<int> columns;                       // of each module
  int width = 0;

  // y is [tokens, width].
  void emit(Program& program, int tokens, const bf16* x, bf16* y) const {
    for (const auto& [weights, column] : products)
      program.add(LinearOp{weights, tokens, x, weights.cols, y + column, width});
  }
};

// A matrix of few rows, held as a stack of runs of its columns, so that its product can take several SMs.
struct ByColumns {
  Weights stack;  // BF16, in which a row of bf16_pair is two

  // Returns each run's products, [tokens, runs, stack.rows], for the caller to add up.
  const float* emit(Program& program, int tokens, const bf16* x) const;
};

// The rows of a table that one rank holds.
struct HostTable {
  Weights held;
  Share share;
};

// What a model's constructor asks for its weights and caches. It runs twice: once with no memory, to measure.
class Layout {
 public:
  Layout(const FormatChooser& formats, const Backend& backend, Ranks ranks = {}, void* weights = nullptr,
         void* kept = nullptr, void* host = nullptr)
      : formats_(formats),
        backend_(backend),
        ranks_(std::move(ranks)),
        weights_(weights),
        kept_(kept),
        host_(host) {}

  const float* vector(const std::string& name, int size, Slot::Kind kind = Slot::Kind::gain,
                      Shard shard = {});
  const float* gain(const std::string& name, int size, bool zero_centred);  // a norm's
  Weights floats(const std::vector<Module>& modules, int cols);             // in float32, one below the other
  const float* constant(const std::vector<float>& values);                  // equal ones share their memory
  std::pair<const float*, const float*> gain_and_bias(const std::string& name, int size);  // a LayerNorm's
  const float* offsets(const std::string& name, int rows, int cols);  // a small table, in float32
  const int* ids(const std::string& name, int rows, int cols, int limit);
  Rope rope(const RopeSpec& spec);

  Weights linear(const Module& module, int cols, Slot::Kind kind = Slot::Kind::linear);
  Weights fixed(Format format, const std::vector<Module>& modules, int cols);
  SideBySide side_by_side(const std::vector<Module>& modules, int cols);

  // The modules lie one below the other, in BF16 or bf16_pair.
  ByColumns by_columns(Format format, const std::vector<Module>& modules, int cols, int runs);

  // In the host's memory, which a GPU reads over the bus. It comes whole, or as `module`.shard_0 and so on.
  // It is BF16, or FP8 with one scale if it is stored so.
  HostTable host_table(const std::string& module, int rows, int cols, int shards);

  // Each expert's parts, expert by expert. With no fused name it is a single MLP. Only the `held` experts
  // get memory. With fp8_tokens, MXFP4 is to be multiplied as mxfp4_fp8.
  Weights stack(const std::vector<Module>& modules, int cols, SlotRun fused, std::optional<Share> held = {},
                bool fp8_tokens = false);

  // Ranks may cut these modules' matrices only at multiples of this.
  int granule(const std::string& prefix, std::initializer_list<std::string_view> modules) const;

  bool stores_quantized(const std::string& prefix, std::initializer_list<std::string_view> modules) const;

  // Returns the cache's index in caches().
  int cache(const CacheSpec& spec);

  // Memory with no tensor of its own, which `job` fills after each load.
  Weights derived(const Weights& shape);
  Weights converted(const std::string& name, const Weights& source, Format format);  // from BF16
  void after_loading(const Job& job) { derivations_.push_back(job); }

  // What `declare` asks for is a draft head's. Trainers seldom have one, so a refit may leave its tensors
  // out, and its memory survives sleep.
  void for_drafts(const std::function<void()>& declare);

  // Throws if the backend cannot run it.
  void require(const std::string& what, const std::string& why_not) const;

  const FormatChooser& formats() const { return formats_; }
  const Backend& backend() const { return backend_; }
  const Ranks& ranks() const { return ranks_; }
  SlotTable& table() { return table_; }
  const SlotTable& table() const { return table_; }
  const std::vector<Job>& derivations() const { return derivations_; }
  const std::vector<std::pair<float*, std::vector<float>>>& constants() const { return constants_; }
  const std::vector<CacheSpec>& caches() const { return caches_; }
  size_t weight_bytes() const { return weights_.used(); }
  size_t kept_bytes() const { return kept_.used(); }
  size_t host_bytes() const { return host_.used(); }
  size_t draft_bytes() const { return draft_bytes_; }  // among those that are kept

 private:
  Carver& memory() { return drafts_ ? kept_ : weights_; }
  Weights place(const std::string& name, const Weights& shape, bool with_bias);
  void add_slot(const Module& module, Weights weights, Slot::Kind kind);

  const FormatChooser& formats_;
  const Backend& backend_;
  Ranks ranks_;
  Carver weights_;
  Carver kept_;  // survives sleep
  Carver host_;
  bool drafts_ = false;
  size_t draft_bytes_ = 0;
  SlotTable table_;
  std::vector<Job> derivations_;
  std::vector<CacheSpec> caches_;
  std::vector<std::pair<float*, std::vector<float>>> constants_;
};

}  // namespace expertly
