#include "weights/layout.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "ops/encode.h"

namespace expertly {
namespace {

std::optional<Cut> cut_of(const Shard& shard, const Weights& own) {
  switch (shard.axis) {
    case Shard::Axis::rows: return Cut{.rows = shard.total, .cols = own.cols, .first_row = shard.first};
    case Shard::Axis::cols: return Cut{.rows = own.rows, .cols = shard.total, .first_col = shard.first};
    default: return {};
  }
}

}  // namespace

std::vector<Module> Module::by_sections(const std::string& name, const Share& own, int items,
                                        std::initializer_list<int> widths, bool bias) {
  const int total = items * std::accumulate(widths.begin(), widths.end(), 0);
  if (own.parts == 1) return {{name, total, bias}};
  std::vector<Module> sections;
  for (int first = 0; const int width : widths) {
    sections.push_back(
        {name, own.count * width, bias, {Shard::Axis::rows, first + own.first * width, total}});
    first += items * width;
  }
  return sections;
}

const float* ByColumns::emit(Program& program, int tokens, const bf16* x) const {
  const int64_t width = int64_t{stack.experts} * stack.rows;
  auto* products = program.buffers().take<float>(tokens * width);
  program.add(LinearOp{.weights = stack,
                       .tokens = tokens,
                       .x = x,
                       .x_stride = int64_t{stack.experts} * stack.cols,
                       .y = products,
                       .y_stride = width,
                       .y_dtype = DType::f32,
                       .x_step = stack.cols,
                       .y_step = stack.rows});
  return products;
}

void Layout::require(const std::string& what, const std::string& why_not) const {
  EX_CHECK(why_not.empty(), "the {} backend cannot run {}: {}", backend_.name(), what, why_not);
}

void Layout::for_drafts(const std::function<void()>& declare) {
  const size_t before = kept_.used();
  drafts_ = true;
  declare();
  drafts_ = false;
  draft_bytes_ += kept_.used() - before;
}

Weights Layout::place(const std::string& name, const Weights& shape, bool with_bias) {
  require_whole_groups(name, shape.format, shape.cols);
  constexpr size_t kMaxBytes = size_t{1} << 60;  // no one stack is larger, so the total cannot wrap
  EX_CHECK(memory().used() < kMaxBytes, "the weights before {} already need {}", name,
           human_bytes(memory().used()));
  Weights product = shape;
  if (shape.format == Format::bf16_pair) product.format = Format::bf16;
  require(name, backend_.why_not(product));
  return place_for(backend_, shape, memory(), with_bias);
}

void Layout::add_slot(const Module& module, Weights weights, Slot::Kind kind) {
  if (!module.bias) weights.bias = nullptr;
  table_.add({.module = module.name,
              .weights = weights,
              .kind = kind,
              .bare = module.bare,
              .cut = cut_of(module.shard, weights),
              .drafts = drafts_});
}

const float* Layout::vector(const std::string& name, int size, Slot::Kind kind, Shard shard) {
  if (kind == Slot::Kind::gain) require(name, backend_.why_not(NormOp{.width = size}));
  const Weights row = Weights{.format = Format::f32, .rows = 1, .cols = size}.place(
      kind == Slot::Kind::optional || kind == Slot::Kind::buffer ? kept_ : memory());
  table_.add({.module = name,
              .weights = row,
              .kind = kind,
              .bare = kind != Slot::Kind::gain,
              .cut = cut_of(shard, row),
              .drafts = drafts_});
  return reinterpret_cast<const float*>(row.codes);
}

const float* Layout::gain(const std::string& name, int size, bool zero_centred) {
  const float* weight = vector(name, size);
  if (!zero_centred) return weight;
  auto* sum = weights_.take<float>(size);
  after_loading(AddOne{weight, size, sum});
  return sum;
}

// Only rows have biases, so this vector is a column.
std::pair<const float*, const float*> Layout::gain_and_bias(const std::string& name, int size) {
  const Weights column = Weights{.format = Format::f32, .rows = size, .cols = 1}.place(memory(), true);
  add_slot({name, size, true}, column, Slot::Kind::gain);
  return {reinterpret_cast<const float*>(column.codes), column.bias};
}

const float* Layout::offsets(const std::string& name, int rows, int cols) {
  const Weights table = Weights{.format = Format::f32, .rows = rows, .cols = cols}.place(memory());
  add_slot({name, rows}, table, Slot::Kind::offset);
  table_.make_last_bare();
  return reinterpret_cast<const float*>(table.codes);
}

const int* Layout::ids(const std::string& name, int rows, int cols, int limit) {
  const Weights table = Weights{.format = Format::f32, .rows = rows, .cols = cols}.place(kept_);
  table_.add({.module = name, .weights = table, .kind = Slot::Kind::buffer, .bare = true, .id_limit = limit});
  return reinterpret_cast<const int*>(table.codes);
}

Weights Layout::floats(const std::vector<Module>& modules, int cols) {
  int rows = 0;
  for (const Module& module : modules) rows += module.rows;
  const Weights weights =
      Weights{.format = Format::f32, .rows = rows, .cols = cols}.place(memory(), modules[0].bias);
  rows = 0;
  for (const Module& module : modules) {
    add_slot(module, weights.slice(rows, module.rows), Slot::Kind::taps);
    rows += module.rows;
  }
  return weights;
}

const float* Layout::constant(const std::vector<float>& values) {
  for (const auto& [address, known] : constants_) {
    if (known == values) return address;
  }
  return constants_.emplace_back(kept_.take<float>(values.size()), values).first;
}

Rope Layout::rope(const RopeSpec& spec) {
  return {constant(spec.frequencies), 2 * static_cast<int>(spec.frequencies.size()), spec.interleaved,
          spec.amplitude};
}

Weights Layout::derived(const Weights& shape) { return place("a derived matrix", shape, false); }

Weights Layout::converted(const std::string& name, const Weights& source, Format format) {
  if (format == source.format) return source;
  const Weights copy = place(name, {format, 1, 1, source.rows, source.cols}, false);
  const Source values{source.codes, DType::bf16, source.cols};
  float* amax = nullptr;
  if (has_matrix_scale(format)) {
    amax = memory().take<float>(1);
    after_loading(Convert{{constant({0}), DType::f32}, 1, 1, amax, DType::f32});
    after_loading(Measure{values, source.rows, source.cols, amax, {}});
  }
  after_loading(encode_job(values, copy, amax));
  return copy;
}

Weights Layout::linear(const Module& module, int cols, Slot::Kind kind) {
  const Format format = formats_.choose(module.name, {}, kind == Slot::Kind::precise);
  const Weights weights = place(module.name, {format, 1, 1, module.rows, cols}, module.bias);
  add_slot(module, weights, kind);
  return weights;
}

Weights Layout::fixed(Format format, const std::vector<Module>& modules, int cols) {
  int rows = 0;
  for (const Module& module : modules) rows += module.rows;
  const Weights weights = place(modules[0].name, {format, 1, 1, rows, cols}, modules[0].bias);
  rows = 0;
  for (const Module& module : modules) {
    add_slot(module, weights.slice(rows, module.rows), Slot::Kind::precise);
    rows += module.rows;
  }
  return weights;
}

SideBySide Layout::side_by_side(const std::vector<Module>& modules, int cols) {
  SideBySide result;
  const auto format_of = [&](size_t i) { return formats_.choose(modules[i].name, {}, modules[i].precise); };
  for (size_t first = 0, end = 0; first < modules.size(); first = end) {
    Weights shape{.format = format_of(first), .cols = cols};
    bool bias = false;
    for (; end < modules.size() && format_of(end) == shape.format; ++end) {
      shape.rows = round_up(shape.rows, shape.row_granule());
      result.columns.push_back(result.width + shape.rows);
      shape.rows += modules[end].rows;
      bias |= modules[end].bias;
    }
    const Weights weights = place(modules[first].name, shape, bias);
    for (size_t i = first; i < end; ++i) {
      add_slot(modules[i], weights.slice(result.columns[i] - result.width, modules[i].rows),
               modules[i].precise ? Slot::Kind::precise : Slot::Kind::linear);
    }
    result.products.emplace_back(weights, result.width);
    result.width += round_up(shape.rows, 8);
  }
  return result;
}

ByColumns Layout::by_columns(Format format, const std::vector<Module>& modules, int cols, int runs) {
  const int halves = format == Format::bf16_pair ? 2 : 1;
  int rows = 0;
  for (const Module& module : modules) rows += module.rows;
  const Weights stack = place(
      modules[0].name, {Format::bf16, runs, 1, round_up(halves * rows, Atom::kRows), cols / runs}, false);
  for (int run = 0; run < runs; ++run) {
    Weights matrix = stack.matrix(run);
    matrix.format = format;
    rows = 0;
    for (Module module : modules) {
      module.shard = {Shard::Axis::cols, run * stack.cols, cols};
      add_slot(module, matrix.slice(rows, module.rows), Slot::Kind::precise);
      rows += module.rows;
    }
  }
  return {stack};
}

HostTable Layout::host_table(const std::string& module, int rows, int cols, int shards) {
  const auto name_of_shard = [&](int index) { return fmt::format("{}.shard_{}", module, index); };
  const bool fp8 = is_fp8(formats_.choose(name_of_shard(0), module, true));
  const int each = ceil_div(rows, shards);
  const Share own = ranks_.share(rows, each);
  const Weights held =
      Weights{.format = fp8 ? Format::fp8_tensor : Format::bf16, .rows = own.count, .cols = cols}.place(
          host_);
  for (int first = 0; first < rows; first += each) {
    const int count = min(each, rows - first);
    const bool here = first >= own.first && first < own.first + own.count;
    add_slot({name_of_shard(first / each), count, false, here ? Shard{} : Shard{Shard::Axis::rows, 0, count}},
             here ? held.slice(first - own.first, count) : held.slice(0, 0), Slot::Kind::table);
  }
  table_.join_last(ceil_div(rows, each), module);
  return {held, own};
}

Weights Layout::stack(const std::vector<Module>& modules, int cols, SlotRun fused, std::optional<Share> held,
                      bool fp8_tokens) {
  const Module& first = modules.front();
  const Format format = formats_.choose(first.name, fused.module, false);
  for (const Module& module : modules) {
    // A module with no tensor is reported later, as missing.
    const Format stored =
        formats_.stores(module.name) ? formats_.choose(module.name, fused.module, false) : format;
    EX_CHECK(stored == format || !formats_.stores(first.name),
             "{} is {} and {} is {}, but they share one product and need one format", first.name,
             name_of(format), module.name, name_of(stored));
  }
  const int experts = static_cast<int>(modules.size()) / fused.parts;
  const Share own = held.value_or(Share{0, experts});
  EX_CHECK(!fp8_tokens || format == Format::mxfp4, "fp8_activations is for MXFP4 experts, and {} is {}",
           first.name, name_of(format));
  if (fp8_tokens) require("fp8_activations", backend_.why_not(Weights{.format = Format::mxfp4_fp8}));
  const Weights multiplied =
      place(first.name, {fp8_tokens ? Format::mxfp4_fp8 : format, own.count, fused.parts, first.rows, cols},
            first.bias);
  Weights weights = multiplied;
  weights.format = format;
  fused.first = static_cast<int>(table_.slots().size());
  fused.experts = experts;
  for (int i = 0; i < std::ssize(modules); ++i) {
    const int index = i - own.first * fused.parts;
    const bool here = index >= 0 && index < own.count * fused.parts;
    Module module = modules[i];
    if (!here) module.shard = {Shard::Axis::rows, 0, first.rows};
    add_slot(module, here ? weights.matrix(0, index) : weights.slice(0, 0), Slot::Kind::linear);
  }
  if (!fused.module.empty()) table_.add_fused(fused);
  return multiplied;
}

// Whole blocks keep the scales of weights, and of FP8 activations, what they are on one rank.
int Layout::granule(const std::string& prefix, std::initializer_list<std::string_view> modules) const {
  const auto quantized = [&](std::string_view module) {
    return is_quantized(formats_.choose(prefix + std::string(module), {}, false));
  };
  return ranks_.size() > 1 && std::ranges::any_of(modules, quantized) ? kScaleBlock : Atom::kRows;
}

bool Layout::stores_quantized(const std::string& prefix,
                              std::initializer_list<std::string_view> modules) const {
  return std::ranges::any_of(modules, [&](std::string_view module) {
    const std::string name = prefix + std::string(module);
    return formats_.stores(name) && is_quantized(formats_.choose(name, {}, true));
  });
}

int Layout::cache(const CacheSpec& spec) {
  caches_.push_back(spec);
  return static_cast<int>(caches_.size()) - 1;
}

}  // namespace expertly
