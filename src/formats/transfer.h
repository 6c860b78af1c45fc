// Jobs that move values between layouts without quantising them.
#pragma once

#include "formats/job.h"

namespace expertly {

// Any float matrix to float32, float16 or BF16 rows with no gaps.
struct Convert {
  Source from;
  int rows, cols;
  void* to;
  DType dtype;
  Alarm alarm{};
  bool reciprocal = false;

  int64_t tasks() const { return Strips::count(rows, cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    bool finite = true;
    Strips::patch(rows, cols, task).cover<8>(team, [&](int row, int col) {
      const int64_t first = int64_t{row} * cols + col;
      float values[8];
      from.load8(row, col, cols, values);
      if (dtype == DType::bf16) {
        bf16 rounded[8];
        EX_UNROLL for (int i = 0; i < 8; ++i) {
          rounded[i] = bf16(values[i]);
          finite &= is_finite(static_cast<float>(rounded[i]));
        }
        store8(static_cast<bf16*>(to) + first, rounded, cols - col);
        return;
      }
      EX_UNROLL for (int i = 0; i < 8; ++i) {
        if (col + i >= cols) break;
        const float value = reciprocal ? 1 / values[i] : values[i];
        finite &= is_finite(value) && is_finite(values[i]);
        store_float(to, dtype, first + i, value);
      }
    });
    alarm.require(finite);
  }
};

// Quantised codes as checkpoints hold them: a byte each, or two a byte with the even column low.
struct StoreCodes : MatrixJob {
  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const Patch patch = patch_of(task);
    if (is_fp8(to.format)) {
      bool finite = true;
      patch.cover<8>(team, [&](int row, int col) {
        uint8_t codes[8];
        EX_UNROLL for (int i = 0; i < 8; ++i) {
          codes[i] = col + i < to.cols ? *from.bytes(row, col + i) : 0;
          finite &= !is_e4m3_nan(codes[i]);
        }
        store8(to.fp8_codes(row) + col, codes, to.cols - col);
      });
      alarm.require(finite);
      return;
    }
    const int word = from.dtype == DType::i32 ? 4 : 1;
    const uint32_t zeros = to.format == Format::int4 ? 0x88 : 0;
    patch.cover<Atom::kGroupCols>(team, [&](int row, int col) {
      NibbleGroup group{};
      EX_UNROLL for (int i = 0; i < Atom::kGroupCols; i += 2) {
        const int byte = (col + i) / 2;
        const uint32_t pair = col + i < to.cols ? from.bytes(row, byte / word)[byte % word] : zeros;
        group.set(i, pair & 15, to.scattered);
        group.set(i + 1, pair >> 4, to.scattered);
      }
      to.group(row, col) = group;
    });
  }
};

// A four-bit matrix's group scales. Each of the source's covers `source_cols` columns.
struct StoreGroupScales : MatrixJob {
  int source_cols;

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    patch_of(task).cover<16>(team, [&](int row, int col) {
      if (col % Atom::scale_cols(to.format) != 0) return;
      const float scale = from.at(row, col / source_cols);
      uint8_t* stored = to.group_scale(row, col);
      if (to.format == Format::int4) {
        store_float(stored, DType::bf16, 0, scale);
        alarm.require(is_finite(scale));
      } else {
        alarm.require(scale >= 0);  // also false for NaN
        *stored = scale == 0 ? 0 : *from.bytes(row, col / source_cols);
      }
    });
  }
};

// Splits MLA's kv_b_proj into the two BF16 stacks of the absorbed form. For each head, its first rows
// become keys.matrix(head), transposed, and the rest values.matrix(head).
struct Absorb {
  Weights from, keys, values;

  int64_t tasks() const { return Strips::count(from.rows, from.cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    Strips::patch(from.rows, from.cols, task).cover<1>(team, [&](int row, int col) {
      const int head = row / (keys.cols + values.rows);
      const int feature = row % (keys.cols + values.rows);
      if (feature < keys.cols) {
        store_float(keys.matrix(head).codes, DType::bf16, col * keys.cols + feature, from.at(row, col));
      } else {
        store_float(values.matrix(head).codes, DType::bf16, (feature - keys.cols) * values.cols + col,
                    from.at(row, col));
      }
    });
  }
};

// Seeded BF16 values, uniform around `mean` with the given standard deviation.
struct FillRandom {
  bf16* to;
  int rows, cols;
  float mean, deviation;
  uint64_t seed;

  int64_t tasks() const { return Strips::count(rows, cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    Strips::patch(rows, cols, task).cover<8>(team, [&](int row, int col) {
      const int64_t first = int64_t{row} * cols + col;
      const uint64_t noise = mix_bits(mix_bits(seed) + first);
      constexpr float kByteDeviation = 73.9F;
      bf16 values[8];
      EX_UNROLL for (int i = 0; i < 8; ++i) {
        const float centred = static_cast<float>((noise >> (8 * i)) & 255) - 127.5F;
        values[i] = bf16(fmaf(centred, deviation / kByteDeviation, mean));
      }
      store8(to + first, values, cols - col);
    });
  }
};

// Adds a hash of each byte and its place to *sum.
struct Checksum {
  static constexpr int64_t kTaskBytes = 1 << 16;

  const void* data;
  int64_t bytes;
  uint64_t salt;
  uint64_t* sum;
  int scattered_atom = 0;  // the bytes of an atom, if its codes are scattered: they count as if they were not

  int64_t tasks() const { return ceil_div(bytes, kTaskBytes); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int64_t end = min(bytes, (task + 1) * kTaskBytes);
    uint64_t total = 0;
    for (int64_t at = task * kTaskBytes + int64_t{team.rank()} * 8; at < end;
         at += int64_t{team.size()} * 8) {
      uint64_t word = 0;
      EX_UNROLL for (int i = 0; i < 8; ++i) {
        if (at + i < end) word |= uint64_t{static_cast<const uint8_t*>(data)[at + i]} << (8 * i);
      }
      if (scattered_atom > 0 && at % scattered_atom < Atom::kCodeBytes)
        word = uint64_t{ScatteredWord::as_nibbles(word >> 32)} << 32 |
               ScatteredWord::as_nibbles(word & 0xFFFFFFFF);
      total += mix_bits(word ^ mix_bits(salt + at));
    }
    team.add(sum, total);
  }
};

}  // namespace expertly
