// The one table from tensor names to places in memory. Files, trainers and tests all write through it.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "checkpoint/incoming.h"
#include "formats/weights.h"

namespace expertly {

// The pieces of a slot that can arrive separately, as bits.
using Pieces = uint8_t;
constexpr Pieces kCodes = 1, kScales = 2, kGlobalScale = 4, kBias = 8;
constexpr Pieces kMatrix = kCodes | kScales | kGlobalScale;

// The shape of a matrix of which a rank holds only some, and where that part begins.
struct Cut {
  int rows, cols;
  int first_row = 0, first_col = 0;
};

// One matrix, with its bias. A vector is a float32 matrix of one row.
struct Slot {
  enum class Kind : uint8_t {
    linear,    // may be quantised
    precise,   // a matrix that is quantised only if it is stored so
    gain,      // a norm's vector
    offset,    // any other vector
    factor,    // a vector of multipliers that is a parameter of no norm
    buffer,    // the same, but trainers do not send it: once loaded, it keeps its value
    table,     // rows that are looked up, in the host's memory
    taps,      // a depthwise convolution's, with a row for each channel
    optional,  // a vector that keeps its value when it is not sent, and when the model sleeps
  };

  std::string module;  // as the family's files spell it
  Weights weights;
  Kind kind = Kind::linear;
  bool bare = false;  // the tensor's name has no ".weight"
  std::optional<Cut> cut{};
  int padded_size = 0;  // a vector may also come this long, with padding at its end
  int id_limit = 0;     // if not 0, its elements are int32 ids below this, and not floats
  bool drafts = false;  // a draft head's: once loaded, it keeps its value as an optional vector does

  bool keeps_its_value() const { return drafts || kind == Kind::optional || kind == Kind::buffer; }

  // Another rank's expert has a slot with no rows, so that every rank checks a refit alike.
  bool is_held() const { return weights.rows > 0; }
  bool is_vector() const { return kind >= Kind::gain; }
  Pieces pieces() const;
  std::string tensor_name(Pieces piece) const;
};

// The slots that one name covers: a single one, or all the matrices of a fused tensor.
struct SlotRun {
  std::string module;
  int first = 0;
  int experts = 0;  // 0 for a single slot
  int parts = 1;
  bool transposed = false, interleaved = false;
  int first_row = 0, joined_rows = 0;  // if given, the slot's whole matrix is some rows of a taller tensor
};

// One piece of one slot, and where it lies in an incoming tensor. Strides are in elements.
struct Write {
  const Incoming* from = nullptr;
  int slot = 0;
  Pieces pieces = 0;  // all of the matrix's, when it comes as floats
  DType dtype = DType::f32;
  int rows = 0, cols = 0;  // no rows, if it is all another rank's
  int64_t offset = 0, row_stride = 0, col_stride = 0;
  bool reciprocal = false;
};

class SlotTable {
 public:
  int add(Slot slot);
  void add_fused(const SlotRun& run);
  void add_alias(const std::string& tensor_name, int slot);

  // The last `count` slots may also come as one tensor, one below the other.
  void join_last(int count, const std::string& module);
  void allow_padding_of_last(int size) { slots_.back().padded_size = size; }
  void make_last_bare() { slots_.back().bare = true; }

  // Makes a vector into a table of ids below `limit`, with `cols` in each row.
  void hold_ids(const std::string& module, int cols, int limit);

  // A tensor of int64 that has no slot, since the config gives its values. If it comes, it must have those.
  void expect(const std::string& module, std::vector<int64_t> values);

  // Modules, in canonical spelling, that are left out on purpose.
  void skip(std::function<bool(std::string_view)> rule) { skip_rules_.push_back(std::move(rule)); }

  const std::vector<Slot>& slots() const { return slots_; }
  const std::vector<SlotRun>& fused() const { return fused_; }

  // Checks the name, dtype and shape, and writes nothing. Empty for a tensor that is skipped.
  std::vector<Write> plan(const Incoming& tensor) const;

 private:
  std::vector<Slot> slots_;
  std::vector<SlotRun> fused_;
  std::unordered_multimap<std::string, SlotRun> runs_;  // a rank may hold several parts of one tensor
  std::unordered_map<std::string, std::string> aliases_;
  std::unordered_map<std::string, std::vector<int64_t>> expected_;
  std::vector<std::function<bool(std::string_view)>> skip_rules_;
};

}  // namespace expertly
