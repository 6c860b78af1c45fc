#include "weights/packing.h"

#include <algorithm>
#include <array>

#include "core/parallel.h"

namespace expertly {
namespace {

template <size_t kCodes, class Decode>
std::array<float, kCodes> tabulate(const Decode& decode) {
  std::array<float, kCodes> values{};
  for (size_t code = 0; code < kCodes; ++code) values[code] = decode(static_cast<uint8_t>(code));
  return values;
}

void decode_fp8(const Weights& from, int row, float* values) {
  static const auto e4m3 = tabulate<256>(from_e4m3);
  const uint8_t* codes = from.fp8_codes(row);
  for (int first = 0; first < from.cols; first += kScaleBlock) {
    const float scale = has_block_scales(from.format) ? from.block_scale(row, first) : from.scales[row];
    for (int col = first; col < min(first + kScaleBlock, from.cols); ++col)
      values[col] = e4m3[codes[col]] * scale;
  }
}

void decode_four_bit(const Weights& from, int row, float* values) {
  static const auto e2m1 = tabulate<16>(from_e2m1);
  static const auto int4 = tabulate<16>(from_int4);
  constexpr int kRun = 16;  // the narrowest scale group
  const auto& table = from.format == Format::int4 ? int4 : e2m1;
  const float outer = has_row_scales(from.format) ? from.scales[row] : 1;
  for (int first = 0; first < from.cols; first += kRun) {
    const NibbleGroup group = from.group(row, first);
    const float scale = load_float(from.group_scale(row, first), Atom::scale_dtype(from.format), 0);
    const int start = first & kRun;
    for (int i = 0; i < kRun; ++i)
      values[first + i] = table[group.get(start + i, from.scattered)] * scale * outer;
  }
}

void pack_four_bit(const Weights& from, int row, uint8_t* codes, uint8_t* scales) {
  for (int first = 0; first < from.cols; first += Atom::kGroupCols) {
    const NibbleGroup group = from.group(row, first);
    for (int i = 0; i < min(Atom::kGroupCols, from.cols - first); i += 2)
      *codes++ = static_cast<uint8_t>(group.get(i, from.scattered) | group.get(i + 1, from.scattered) << 4);
  }
  for (int col = 0; col < from.cols; col += Atom::scale_cols(from.format)) {
    const uint8_t* scale = from.group_scale(row, col);
    for (int i = 0; i < Atom::scale_size(from.format); ++i) *scales++ = scale[i];
  }
}

uint8_t* grow(std::vector<uint8_t>& bytes, size_t more) {
  bytes.resize(bytes.size() + more);
  return bytes.data() + bytes.size() - more;
}

void extend(std::vector<uint8_t>& bytes, const void* from, size_t count) {
  std::copy_n(static_cast<const uint8_t*>(from), count, grow(bytes, count));
}

}  // namespace

void decode_row(const Weights& from, int row, float* values) {
  if (is_fp8(from.format)) return decode_fp8(from, row, values);
  if (is_four_bit(from.format)) return decode_four_bit(from, row, values);
  if (from.format == Format::bf16) {
    const bf16* stored = reinterpret_cast<const bf16*>(from.codes) + int64_t{row} * from.cols;
    for (int col = 0; col < from.cols; ++col) values[col] = static_cast<float>(stored[col]);
    return;
  }
  for (int col = 0; col < from.cols; ++col) values[col] = from.at(row, col);
}

void Packed::append(const Weights& rows) {
  if (!is_four_bit(rows.format)) {
    extend(codes, rows.codes, rows.bytes_of_rows(rows.rows));
    const int64_t count = rows.format == Format::fp8_tensor ? scales.empty() : rows.scales_of_rows(rows.rows);
    extend(scales, rows.scales, count * sizeof(float));
    return;
  }
  if (rows.format == Format::nvfp4) global_scale = rows.scales[0];
  const size_t code_bytes = rows.cols / 2;
  const size_t scale_bytes =
      size_t{1} * rows.cols / Atom::scale_cols(rows.format) * Atom::scale_size(rows.format);
  uint8_t* new_codes = grow(codes, rows.rows * code_bytes);
  uint8_t* new_scales = grow(scales, rows.rows * scale_bytes);
  parallel_for(rows.rows, [&](int64_t row) {
    pack_four_bit(rows, static_cast<int>(row), new_codes + row * code_bytes, new_scales + row * scale_bytes);
  });
}

}  // namespace expertly
