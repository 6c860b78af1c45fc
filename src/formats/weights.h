// Weight matrices as values: a format, a shape and three pointers.
#pragma once

#include "core/carver.h"
#include "expertly/format.h"
#include "formats/numbers.h"

namespace expertly {

constexpr int kScaleBlock = 128;

EX_HD constexpr bool has_block_scales(Format f) { return f == Format::fp8 || f == Format::fp8_ue8m0; }
EX_HD constexpr bool has_matrix_scale(Format f) { return f == Format::fp8_tensor || f == Format::nvfp4; }
EX_HD constexpr bool has_row_scales(Format f) { return f == Format::fp8_channel || has_matrix_scale(f); }
EX_HD constexpr bool is_fp8(Format f) { return f >= Format::fp8 && f <= Format::fp8_tensor; }
EX_HD constexpr bool is_four_bit(Format f) {
  return (f >= Format::nvfp4 && f <= Format::int4) || f == Format::mxfp4_fp8;
}
EX_HD constexpr bool is_quantized(Format f) { return is_fp8(f) || is_four_bit(f); }
EX_HD constexpr bool takes_fp8_tokens(Format f) { return is_fp8(f) || f == Format::mxfp4_fp8; }  // on a GPU

// The dtype of an unquantised format's elements, and the other way round.
EX_HD constexpr DType plain_dtype(Format f) {
  return f == Format::f32 ? DType::f32 : f == Format::f16 ? DType::f16 : DType::bf16;
}
constexpr Format plain_format(DType dtype) {
  return dtype == DType::f32 ? Format::f32 : dtype == DType::f16 ? Format::f16 : Format::bf16;
}

// Throws unless an option may name the format.
void require_offered(Format format);

// Throws, naming the module, unless its columns are whole groups of the format's scales.
void require_whole_groups(std::string_view module, Format format, int cols);

// Four-bit matrices are stored as strips of 8 rows, and a strip as atoms of 64 columns that hold their
// own scales, so that one copy fetches both:
//
//   atom   = codes[2 groups][8 rows][16 bytes], scales[8 rows][4 bytes; 2 for MXFP4]
//   group  = 32 columns as 8 half-words; nibble j of half-word h is column 8j + h
//
// With that order, a tensor-core thread's fragments are one 32-bit word of the group.
struct Atom {
  static constexpr int kRows = 8;
  static constexpr int kCols = 64;
  static constexpr int kGroupCols = 32;
  static constexpr int kGroupBytes = 16;
  static constexpr int kCodeBytes = 256;

  EX_HD static constexpr int scale_cols(Format f) { return f == Format::nvfp4 ? 16 : 32; }
  EX_HD static constexpr int scale_size(Format f) { return f == Format::int4 ? 2 : 1; }
  EX_HD static constexpr int row_scale_bytes(Format f) { return kCols / scale_cols(f) * scale_size(f); }
  EX_HD static constexpr int bytes(Format f) { return kCodeBytes + kRows * row_scale_bytes(f); }
  EX_HD static constexpr DType scale_dtype(Format f) {
    return f == Format::nvfp4 ? DType::e4m3 : f == Format::int4 ? DType::bf16 : DType::e8m0;
  }
};

// For a GPU, the bits of each word of FP4 codes are scattered, so that eight instructions take all its four
// pairs to their places in two BF16s: the sign to bit 15, and the rest to bits 8-6.
struct ScatteredWord {
  static constexpr uint32_t kPlaces = 0x81C081C0;

  EX_HD static constexpr uint32_t pair(uint32_t word, int nibble) {
    const uint32_t turned = word << 6 | word >> 26;
    return kPlaces & (nibble < 2    ? word << (3 * nibble)
                      : nibble == 2 ? turned
                                    : (turned & 0x001B001B) * 0x1084);
  }

  EX_HD static constexpr uint32_t get(uint32_t word, int nibble, int half) {
    const uint32_t placed = pair(word, nibble) >> (16 * half);
    return (placed >> 12 & 8) | (placed >> 6 & 7);
  }

  EX_HD static constexpr uint32_t as_nibbles(uint32_t word) {
    uint32_t nibbles = 0;
    EX_UNROLL for (int i = 0; i < 8; ++i) nibbles |= get(word, i % 4, i / 4) << (4 * i);
    return nibbles;
  }

  EX_HD static constexpr uint32_t bits_of(uint32_t code, int nibble, int half) {
    if (nibble < 3) return ((code & 8) << 12 | (code & 7) << 6) << (16 * half) >> (3 * nibble);
    const uint32_t turned = ((code & 8) | (code >> 1 & 3) | (code & 1) << 4) << (16 * half);
    return turned >> 6 | turned << 26;
  }
};

struct alignas(16) NibbleGroup {
  uint32_t words[4];

  EX_HD uint32_t get(int col, bool scattered) const {
    const uint32_t word = words[col % 8 / 2];
    return scattered ? ScatteredWord::get(word, col / 8, col % 2) : word >> shift(col) & 15;
  }
  EX_HD void set(int col, uint32_t code, bool scattered) {
    words[col % 8 / 2] |= scattered ? ScatteredWord::bits_of(code, col / 8, col % 2) : code << shift(col);
  }

 private:
  EX_HD static int shift(int col) { return col % 2 * 16 + col / 8 * 4; }
};

// A stack of [rows, cols] matrices, for y = W x: `parts` of them (gate, then up) for each expert.
struct Weights {
  Format format = Format::bf16;
  int experts = 1;
  int parts = 1;
  int rows = 0;
  int cols = 0;
  std::byte* codes = nullptr;
  float* scales = nullptr;  // of each block, or of each row: a matrix's one scale is repeated
  float* bias = nullptr;    // of each row, or null
  bool scattered = false;   // see ScatteredWord

  // Takes room for this format and shape.
  Weights place(Carver& memory, bool with_bias = false) const;
  size_t placed_bytes(bool with_bias = false) const;

  // A slice of rows may start only at a multiple of this.
  EX_HD int row_granule() const { return has_block_scales(format) ? kScaleBlock : Atom::kRows; }

  EX_HD int64_t bytes_of_rows(int64_t count) const {
    if (is_four_bit(format))
      return ceil_div(count, Atom::kRows) * ceil_div(cols, Atom::kCols) * Atom::bytes(format);
    const int element = is_fp8(format) ? 1 : format == Format::bf16 || format == Format::f16 ? 2 : 4;
    return count * cols * element;
  }

  EX_HD int64_t scales_of_rows(int64_t count) const {
    if (has_block_scales(format)) return ceil_div(count, kScaleBlock) * ceil_div(cols, kScaleBlock);
    return has_row_scales(format) ? count : 0;
  }

  EX_HD Weights matrix(int expert, int part = 0) const {
    const int64_t index = int64_t{expert} * parts + part;
    return view(rows, index * bytes_of_rows(rows), index * scales_of_rows(rows), index * rows);
  }

  // The rest is for a single matrix.

  EX_HD Weights slice(int first, int count) const {
    return view(count, bytes_of_rows(first), scales_of_rows(first), first);
  }

  EX_HD float& block_scale(int row, int col) const {
    return scales[row / kScaleBlock * ceil_div(cols, kScaleBlock) + col / kScaleBlock];
  }

  EX_HD uint8_t* fp8_codes(int row) const { return reinterpret_cast<uint8_t*>(codes) + int64_t{row} * cols; }

  EX_HD std::byte* atom(int row, int col) const {
    return codes + bytes_of_rows(row - row % Atom::kRows) + col / Atom::kCols * Atom::bytes(format);
  }

  EX_HD NibbleGroup& group(int row, int col) const {
    auto* groups = reinterpret_cast<NibbleGroup*>(atom(row, col));
    return groups[col % Atom::kCols / Atom::kGroupCols * Atom::kRows + row % Atom::kRows];
  }

  EX_HD uint8_t* group_scale(int row, int col) const {
    return reinterpret_cast<uint8_t*>(atom(row, col)) + Atom::kCodeBytes +
           row % Atom::kRows * Atom::row_scale_bytes(format) +
           col % Atom::kCols / Atom::scale_cols(format) * Atom::scale_size(format);
  }

  // The meaning of every format. Kernels decode faster, and must agree with this.
  EX_HD float at(int row, int col) const {
    const int64_t index = int64_t{row} * cols + col;
    if (format == Format::bf16_pair) {
      const int64_t high = index + int64_t{row} * cols;
      return load_float(codes, DType::bf16, high) + load_float(codes, DType::bf16, high + cols);
    }
    if (!is_quantized(format)) return load_float(codes, plain_dtype(format), index);
    const float outer = has_block_scales(format) ? block_scale(row, col)
                        : has_row_scales(format) ? scales[row]
                                                 : 1;
    if (is_fp8(format)) return from_e4m3(fp8_codes(row)[col]) * outer;
    const uint32_t code = group(row, col).get(col % Atom::kGroupCols, scattered);
    const float value = format == Format::int4 ? from_int4(code) : from_e2m1(code);
    return value * load_float(group_scale(row, col), Atom::scale_dtype(format), 0) * outer;
  }

 private:
  EX_HD Weights view(int count, int64_t code_offset, int64_t scale_offset, int64_t bias_offset) const {
    return {format,
            1,
            1,
            count,
            cols,
            codes + code_offset,
            scales + scale_offset,
            bias ? bias + bias_offset : nullptr,
            scattered};
  }
};

}  // namespace expertly
