#include "weights/slots.h"

#include <algorithm>
#include <bit>
#include <ranges>

#include "checkpoint/names.h"
#include "core/check.h"

namespace expertly {
namespace {

// Works out what a tensor holds for each matrix of its run: the piece, its dtype and its shape.
class PieceFinder {
 public:
  PieceFinder(const Incoming& incoming, const Slot& slot, const SlotRun& run)
      : incoming_(incoming), slot_(slot), run_(run), weights_(slot.weights), dtype_(incoming.tensor.dtype) {
    if (!slot.cut) return;
    weights_.rows = slot.cut->rows;
    weights_.cols = slot.cut->cols;
  }

  Write find(Role role) const {
    switch (role) {
      case Role::weight: return weight();
      case Role::scale: return scale();
      case Role::bias: return floats(kBias, weights_.rows, 1);
      default: break;
    }
    Write write = floats(kGlobalScale, 1, 1);
    write.reciprocal = role == Role::inverse_global_scale;
    return write;
  }

 private:
  Write piece(Pieces pieces, DType dtype, int rows, int cols) const {
    EX_CHECK((pieces & slot_.pieces()) != 0,
             "tensor {} has no place in this model: {} is held as {}, {} a bias", incoming_.name, run_.module,
             name_of(weights_.format), weights_.bias ? "with" : "without");
    return {&incoming_, 0, static_cast<Pieces>(pieces & slot_.pieces()), dtype, rows, cols};
  }

  void require_dtype(bool fits, std::string_view wanted) const {
    EX_CHECK(fits, "tensor {} is {}; for {} weights it must be {}", incoming_.name, name_of(dtype_),
             name_of(weights_.format), wanted);
  }

  Write floats(Pieces pieces, int rows, int cols) const {
    const Write write = piece(pieces, dtype_, rows, cols);
    require_dtype(is_wide_float(dtype_), "float32, float16 or bfloat16");
    return write;
  }

  Write weight() const {
    if (is_wide_float(dtype_) || !is_quantized(weights_.format))
      return floats(kMatrix, weights_.rows, weights_.cols);
    if (is_fp8(weights_.format)) {
      require_dtype(dtype_ == DType::e4m3, "float8_e4m3fn or a wider float");
      return piece(kCodes, dtype_, weights_.rows, weights_.cols);
    }
    const bool words = weights_.format == Format::int4;
    require_dtype(words ? dtype_ == DType::i32 : dtype_ == DType::u8 || dtype_ == DType::i8,
                  words ? "int32 or floats" : "uint8 or floats");
    return piece(kCodes, dtype_, weights_.rows, ceil_div(weights_.cols, words ? 8 : 2));
  }

  Write scale() const {
    const Format format = weights_.format;
    const bool exponents = dtype_ == DType::u8 || dtype_ == DType::e8m0;
    if (has_block_scales(format)) {
      EX_CHECK(run_.parts == 1 || weights_.rows % kScaleBlock == 0,
               "tensor {}: its blocks would straddle gate and up, which have {} rows each; send them apart",
               incoming_.name, weights_.rows);
      const int rows = ceil_div(weights_.rows, kScaleBlock);
      const int cols = ceil_div(weights_.cols, kScaleBlock);
      return exponents ? piece(kScales, DType::e8m0, rows, cols) : floats(kScales, rows, cols);
    }
    if (!is_four_bit(format)) return floats(kScales, format == Format::fp8_channel ? weights_.rows : 1, 1);
    const int groups = ceil_div(weights_.cols, Atom::scale_cols(format));
    if (format == Format::int4) {
      // Wider groups are repeated. Any width but a power of two means that the last group was cut short.
      const int64_t given = incoming_.tensor.shape.empty() ? 0 : incoming_.tensor.shape.back();
      const bool wider = given == 1 || (given > 0 && groups % given == 0 &&
                                        std::has_single_bit(static_cast<uint64_t>(groups / given)));
      return floats(kScales, weights_.rows, wider ? static_cast<int>(given) : groups);
    }
    require_dtype(format == Format::nvfp4 ? dtype_ == DType::e4m3 : exponents,
                  name_of(Atom::scale_dtype(format)));
    return piece(kScales, Atom::scale_dtype(format), weights_.rows, groups);
  }

  const Incoming& incoming_;
  const Slot& slot_;
  const SlotRun& run_;
  Weights weights_;  // with the whole matrix's shape
  DType dtype_;
};

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// The tensor's strides along the axes of `expected`. Axes of size 1 may be there or not.
Shape strides_along(const Incoming& incoming, const Tensor& tensor, const Shape& expected) {
  const bool is_list = without_ones(expected).size() <= 1 || tensor.shape.size() != expected.size();
  EX_CHECK(is_list ? without_ones(tensor.shape) == without_ones(expected) : tensor.shape == expected,
           "tensor {} has shape {}, and the model needs {}", incoming.name, incoming.tensor.shape,
           without_ones(expected).size() == 1 ? without_ones(expected) : expected);
  Shape strides(expected.size());
  size_t axis = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (expected[i] == 1) continue;
    while (tensor.shape[axis] == 1) ++axis;
    strides[i] = tensor.stride(axis++);
    EX_CHECK(strides[i] >= 0, "tensor {} has a negative stride", incoming.name);
  }
  return strides;
}

std::vector<Write> spread(Write write, const SlotRun& run) {
  const Incoming& incoming = *write.from;
  Tensor tensor = incoming.tensor;
  write.slot = run.first;
  if (run.experts == 0) {
    const Shape strides = strides_along(incoming, tensor, {write.rows, write.cols});
    write.row_stride = strides[0];
    write.col_stride = strides[1];
    return {write};
  }

  if (write.pieces == kCodes && tensor.shape.size() == 4 &&
      tensor.contiguous()) {  // gpt-oss' blocks of 16 bytes
    tensor = {
        tensor.data, tensor.dtype, {tensor.shape[0], tensor.shape[1], tensor.shape[2] * tensor.shape[3]}};
  }
  // One scale may serve both parts, or all the experts.
  const bool scalar =
      write.rows == 1 && write.cols == 1 && (write.pieces == kScales || write.pieces == kGlobalScale);
  Shape expected = {scalar && tensor.size() == 1 ? 1 : run.experts,
                    scalar && tensor.size() <= run.experts ? 1 : int64_t{run.parts} * write.rows, write.cols};
  const bool transposed = run.transposed && (write.pieces & kCodes) && is_wide_float(write.dtype);
  EX_CHECK(!run.transposed || write.dtype != DType::e4m3 || write.pieces != kCodes,
           "tensor {}: this family's fused FP8 experts could lie either way round; store them one by one",
           incoming.name);
  if (transposed) std::swap(expected[1], expected[2]);
  Shape strides = strides_along(incoming, tensor, expected);
  if (transposed) std::swap(strides[1], strides[2]);

  write.row_stride = strides[1] * (run.interleaved ? run.parts : 1);
  write.col_stride = strides[2];
  std::vector<Write> writes;
  for (int i = 0; i < run.experts * run.parts; ++i, ++write.slot) {
    write.offset =
        i / run.parts * strides[0] + i % run.parts * strides[1] * (run.interleaved ? 1 : write.rows);
    writes.push_back(write);
  }
  return writes;
}

// The host checks the ids. The writer then moves each as it would a float32, which keeps its bits; of an
// int64 it takes the low half.
Write plan_ids(const Incoming& incoming, const Slot& slot, int index) {
  const Tensor& table = incoming.tensor;
  const Shape shape = {slot.weights.rows, slot.weights.cols};
  EX_CHECK((table.dtype == DType::i32 || table.dtype == DType::i64) && table.shape == shape,
           "tensor {} is {} of shape {}, and must be int32 or int64 of shape {}", incoming.name,
           name_of(table.dtype), table.shape, shape);
  const std::vector<uint8_t> bytes = incoming.read();
  const int64_t words = size_of(table.dtype) / size_of(DType::f32);
  for (size_t at = 0; at < bytes.size(); at += size_of(table.dtype)) {
    int64_t id = 0;
    std::memcpy(&id, &bytes[at], size_of(table.dtype));
    if (words == 1) id = static_cast<int32_t>(id);
    EX_CHECK(id >= 0 && id < slot.id_limit, "tensor {} names {} {}, and there are {}", incoming.name,
             slot.drafts ? "token" : "expert", id, slot.id_limit);
  }
  return {&incoming,         index, kCodes,           DType::f32, slot.weights.rows,
          slot.weights.cols, 0,     words * shape[1], words};
}

// A tensor with no data is only being asked about. Some trainers cast all that they send to floats, which
// cannot hold these values.
void require_values(const Incoming& incoming, const std::vector<int64_t>& expected) {
  const Tensor& tensor = incoming.tensor;
  EX_CHECK((tensor.dtype == DType::i64 || is_wide_float(tensor.dtype)) &&
               tensor.shape == Shape{std::ssize(expected)},
           "tensor {} is {} of shape {}, and must be int64 of shape [{}]", incoming.name,
           name_of(tensor.dtype), tensor.shape, expected.size());
  if (tensor.dtype != DType::i64 || (!incoming.file && !tensor.data)) return;
  std::vector<int64_t> values(expected.size());
  std::memcpy(values.data(), incoming.read().data(), incoming.bytes());
  EX_CHECK(values == expected, "tensor {} holds {}, and the config gives {}", incoming.name, values,
           expected);
}

// From a piece of the whole matrix to the part of it that the slot holds.
void narrow(Write& write, const Slot& slot) {
  const Cut& cut = *slot.cut;
  const Weights& own = slot.weights;
  // Parts that are cut by columns are summed, so only the first has the bias.
  if (!slot.is_held() || (write.pieces == kBias && cut.first_col > 0)) {
    write.rows = 0;
    return;
  }
  const bool blocks = write.pieces == kScales && has_block_scales(own.format);
  if (write.rows > 1) {
    const int height = blocks ? kScaleBlock : 1;
    write.offset += cut.first_row / height * write.row_stride;
    write.rows = ceil_div(own.rows, height);
  }
  if (write.cols > 1) {
    const int width = blocks ? kScaleBlock : cut.cols / write.cols;
    EX_CHECK(blocks || (cut.first_col % width == 0 && own.cols % width == 0),
             "tensor {} has a scale for each {} columns, and cannot be split over this many ranks",
             write.from->name, width);
    write.offset += cut.first_col / width * write.col_stride;
    write.cols = ceil_div(own.cols, width);
  }
}

Cut cut_or_whole(const Slot& slot) { return slot.cut.value_or(Cut{slot.weights.rows, slot.weights.cols}); }

// The slot with its place in a tensor that holds more than its own whole matrix, or nothing if this one does
// not.
std::optional<Slot> as_part_of(const Tensor& tensor, const Slot& slot, const SlotRun& run) {
  Cut cut = cut_or_whole(slot);
  if (run.joined_rows > 0) {
    cut.rows = run.joined_rows;
    cut.first_row += run.first_row;
  } else if (slot.padded_size > cut.cols && tensor.size() == slot.padded_size) {
    cut.cols = slot.padded_size;
  } else {
    return {};
  }
  Slot part = slot;
  part.cut = cut;
  return part;
}

}  // namespace

Pieces Slot::pieces() const {
  return kCodes | (is_quantized(weights.format) ? kScales : 0) |
         (weights.format == Format::nvfp4 ? kGlobalScale : 0) | (weights.bias ? kBias : 0);
}

std::string Slot::tensor_name(Pieces piece) const {
  if (piece & kCodes) return bare ? module : module + ".weight";
  if (piece & kScales)
    return module + (has_block_scales(weights.format) ? ".weight_scale_inv" : ".weight_scale");
  return module + (piece & kGlobalScale ? ".weight_scale_2 (or weight_global_scale)" : ".bias");
}

int SlotTable::add(Slot slot) {
  const int index = static_cast<int>(slots_.size());
  runs_.emplace(canonical_module(slot.module), SlotRun{slot.module, index});
  slots_.push_back(std::move(slot));
  return index;
}

void SlotTable::add_fused(const SlotRun& run) {
  runs_.emplace(canonical_module(run.module), run);
  fused_.push_back(run);
}

void SlotTable::add_alias(const std::string& tensor_name, int slot) {
  aliases_.emplace(canonical_module(tensor_name), slots_[slot].tensor_name(kCodes));
}

void SlotTable::join_last(int count, const std::string& module) {
  const auto end = static_cast<int>(slots_.size());
  int total = 0;
  for (int i = end - count; i < end; ++i) total += cut_or_whole(slots_[i]).rows;
  for (int i = end - count, row = 0; i < end; row += cut_or_whole(slots_[i++]).rows)
    runs_.emplace(canonical_module(module),
                  SlotRun{.module = module, .first = i, .first_row = row, .joined_rows = total});
}

void SlotTable::hold_ids(const std::string& module, int cols, int limit) {
  Slot& slot = slots_[runs_.find(canonical_module(module))->second.first];
  slot.weights.rows = slot.weights.cols / cols;
  slot.weights.cols = cols;
  slot.id_limit = limit;
}

void SlotTable::expect(const std::string& module, std::vector<int64_t> values) {
  expected_.emplace(canonical_module(module), std::move(values));
}

std::vector<Write> SlotTable::plan(const Incoming& tensor) const {
  const auto alias = aliases_.empty() ? aliases_.end() : aliases_.find(canonical_module(tensor.name));
  const TensorName name = parse_name(alias == aliases_.end() ? tensor.name : alias->second);
  if (name.role == Role::unused) return {};
  if (const auto found = expected_.find(name.module); found != expected_.end()) {
    require_values(tensor, found->second);
    return {};
  }
  const auto [begin, end] = runs_.equal_range(name.module);
  EX_CHECK(
      begin != end || std::ranges::any_of(skip_rules_, [&](const auto& rule) { return rule(name.module); }),
      "unknown tensor {}: the model has no place for it", tensor.name);
  std::vector<Write> writes;
  for (const auto& [module, run] : std::ranges::subrange(begin, end)) {
    const Slot& first = slots_[run.first];
    if (first.id_limit > 0) return {plan_ids(tensor, first, run.first)};
    // AutoGPTQ gives every module that it quantises a bias.
    const bool spare = name.role == Role::bias && !first.weights.bias && first.weights.format == Format::int4;
    if (spare && tensor.is_all_zero()) return {};
    const std::optional<Slot> inside = as_part_of(tensor.tensor, first, run);
    for (Write write : spread(PieceFinder(tensor, inside ? *inside : first, run).find(name.role), run)) {
      if (const Slot& slot = inside ? *inside : slots_[write.slot]; slot.cut) narrow(write, slot);
      writes.push_back(write);
    }
  }
  return writes;
}

}  // namespace expertly
