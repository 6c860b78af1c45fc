// Weights stay in their stored format, and become floats a vector at a time.
#include <algorithm>
#include <array>
#include <vector>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/matmul.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));

// The sums and their operands must fit in the vector registers.
constexpr int kTileRows = 4;
constexpr int kTileTokens = kLanes == 16 || HWY_ARCH_ARM ? 4 : 2;

// A row reader gives the kLanes weights from a column on.

template <class Element>
struct PlainRow {
  const Element* elements = nullptr;

  static PlainRow of(const Weights& matrix, int row) {
    return {reinterpret_cast<const Element*>(matrix.codes) + int64_t{row} * matrix.cols};
  }

  HWY_INLINE Vector load(int col) const {
    if constexpr (std::is_same_v<Element, float>) {
      return hn::LoadU(kFloats, elements + col);
    } else {
      return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<Element, Floats>(), elements + col));
    }
  }
};

struct Fp8Row {
  const int8_t* codes = nullptr;
  const float* scales = nullptr;
  int block_mask = 0;  // zero when one scale serves the whole row

  static Fp8Row of(const Weights& matrix, int row) {
    const bool blocks = has_block_scales(matrix.format);
    return {reinterpret_cast<const int8_t*>(matrix.fp8_codes(row)),
            blocks ? &matrix.block_scale(row, 0) : matrix.scales + row, blocks ? -1 : 0};
  }

  // Moved into a float16, an E4M3 reads as 2^-8 of itself, subnormals included.
  HWY_INLINE Vector load(int col) const {
    const hn::Rebind<int16_t, Floats> halves;
    const auto widened = hn::PromoteTo(halves, hn::LoadU(hn::Rebind<int8_t, Floats>(), codes + col));
    const auto moved = hn::And(hn::ShiftLeft<7>(widened), hn::Set(halves, static_cast<int16_t>(0xBF80)));
    const Vector values = hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), moved));
    return hn::Mul(values,
                   hn::Set(kFloats, 256 * scales[static_cast<unsigned>(col) / kScaleBlock & block_mask]));
  }
};

// Any format, slowly: for the ends of rows, and for targets with no byte shuffle.
struct ScalarRow {
  const Weights* matrix = nullptr;
  int row = 0;

  static ScalarRow of(const Weights& matrix, int row) { return {&matrix, row}; }

  Vector load(int col) const {
    std::array<float, kLanes> values{};
    for (int i = 0; i < kLanes && col + i < matrix->cols; ++i) values[i] = matrix->at(row, col + i);
    return hn::LoadU(kFloats, values.data());
  }
};

#if HWY_TARGET == HWY_SCALAR
template <Format>
using FourBitRow = ScalarRow;
#else
template <class T, size_t kCount, class Function>
HWY_INLINE std::array<T, kCount> tabulate(const Function& function) {
  std::array<T, kCount> table{};
  for (size_t i = 0; i < kCount; ++i) table[i] = static_cast<T>(function(static_cast<uint32_t>(i)));
  return table;
}

template <Format kFormat>
struct FourBitRow {
  struct Tables {
    std::array<uint32_t, Atom::kGroupCols> bytes, shifts;  // where each column's nibble is
    std::array<uint8_t, 16> values;                        // twice each code's value
    std::array<float, 256> scales;
  };

  const Tables* tables = nullptr;
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;
  float row_scale = 0;

  static FourBitRow of(const Weights& matrix, int row) {
    static const Tables tables{
        tabulate<uint32_t, Atom::kGroupCols>([](uint32_t col) { return col % 8 * 2 + col / 16; }),
        tabulate<uint32_t, Atom::kGroupCols>([](uint32_t col) { return col / 8 % 2 * 4; }),
        tabulate<uint8_t, 16>([](uint32_t code) {
          return kFormat == Format::int4 ? 2 * static_cast<int>(code) - 16
                                         : static_cast<int>(2 * from_e2m1(code));
        }),
        tabulate<float, 256>(
            [](uint8_t code) { return kFormat == Format::nvfp4 ? from_e4m3(code) : from_e8m0(code); })};
    return {&tables, reinterpret_cast<const uint8_t*>(&matrix.group(row, 0)), matrix.group_scale(row, 0),
            (has_row_scales(kFormat) ? matrix.scales[row] : 1) / 2};
  }

  HWY_INLINE Vector load(int signed_col) const {
    const hn::RebindToUnsigned<Floats> words;
    const hn::Repartition<uint8_t, Floats> bytes;
    const auto col = static_cast<size_t>(signed_col);
    const size_t atom = col / Atom::kCols * Atom::bytes(kFormat);
    const auto group =
        hn::LoadDup128(bytes, codes + atom + col / Atom::kGroupCols % 2 * Atom::kRows * Atom::kGroupBytes);
    const auto picked = hn::TableLookupBytes(group, hn::LoadU(words, &tables->bytes[col % Atom::kGroupCols]));
    const auto nibbles = hn::And(hn::Shr(picked, hn::LoadU(words, &tables->shifts[col % Atom::kGroupCols])),
                                 hn::Set(words, 15));
    const auto looked_up = hn::TableLookupBytes(hn::LoadDup128(bytes, tables->values.data()), nibbles);
    const auto doubled =
        hn::ShiftRight<24>(hn::ShiftLeft<24>(hn::BitCast(hn::RebindToSigned<Floats>(), looked_up)));

    const size_t index = col % Atom::kCols / Atom::scale_cols(kFormat);
    const float scale = kFormat == Format::int4 ? load_float(scales + atom, DType::bf16, index)
                                                : tables->scales[scales[atom + index]];
    return hn::Mul(hn::ConvertTo(kFloats, doubled), hn::Set(kFloats, scale * row_scale));
  }
};
#endif

template <class Row>
using Rows = std::array<Row, kTileRows>;

template <int kTokens, class Row>
HWY_INLINE void accumulate(const Rows<Row>& rows, const float* const* x, int col,
                           Vector (&sums)[kTileRows][kTokens]) {
#pragma GCC unroll 4
  for (int r = 0; r < kTileRows; ++r) {
    const Vector weights = rows[r].load(col);
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t)
      sums[r][t] = hn::MulAdd(weights, hn::LoadU(kFloats, x[t] + col), sums[r][t]);
  }
}

// `ends` holds the last, partial vector of each row.
template <int kTokens, class Row>
HWY_NOINLINE void multiply_tokens(const Rows<Row>& rows, const float* ends, const Panel& panel,
                                  int first_token, float* out) {
  const int cols = panel.matrix.cols;
  const int whole = cols / kLanes * kLanes;
  for (; first_token + kTokens <= panel.tokens; first_token += kTokens) {
    std::array<const float*, kTokens> x{};
    std::copy_n(panel.x + first_token, kTokens, x.begin());
    Vector sums[kTileRows][kTokens];
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows * kTokens; ++i) sums[i / kTokens][i % kTokens] = hn::Zero(kFloats);
    for (int col = 0; col < whole; col += kLanes) accumulate<kTokens>(rows, x.data(), col, sums);
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows * kTokens; ++i) {
      const int r = i / kTokens;
      const int t = i % kTokens;
      Vector sum = sums[r][t];
      if (whole < cols)
        sum = hn::MulAdd(hn::LoadU(kFloats, ends + r * kLanes), hn::LoadU(kFloats, x[t] + whole), sum);
      out[(first_token + t) * kPanelRows + r] = hn::GetLane(hn::SumOfLanes(kFloats, sum));
    }
  }
  if constexpr (kTokens > 1) {
    if (first_token < panel.tokens) multiply_tokens<kTokens / 2>(rows, ends, panel, first_token, out);
  }
}

template <class Row>
void multiply_as(const Panel& panel, PanelSums& sums) {
  const Weights& matrix = panel.matrix;
  const int whole = matrix.cols / kLanes * kLanes;
  // With many tokens, a quantised row is decoded once, not once for each tile of them.
  const bool decode_first = is_quantized(matrix.format) && panel.tokens > 2 * kTileTokens;
  thread_local std::vector<float> decoded;
  if (decode_first) decoded.resize(static_cast<size_t>(kTileRows) * whole + kMaxLanes);

  for (int first = 0; first < panel.rows; first += kTileRows) {
    Rows<Row> rows;
    std::array<float, size_t{kTileRows} * kLanes> ends{};
    for (int r = 0; r < kTileRows; ++r) {
      const int row = panel.first_row + lesser(first + r, panel.rows - 1);
      rows[r] = Row::of(matrix, row);
      if (whole < matrix.cols) hn::StoreU(ScalarRow::of(matrix, row).load(whole), kFloats, &ends[r * kLanes]);
    }
    if (!decode_first) {
      multiply_tokens<kTileTokens>(rows, ends.data(), panel, 0, &sums[0][first]);
      continue;
    }
    Rows<PlainRow<float>> floats;
    auto* to = reinterpret_cast<float*>(
        round_up(reinterpret_cast<uintptr_t>(decoded.data()), kMaxLanes * sizeof(float)));
    for (int r = 0; r < kTileRows; ++r, to += whole) {
      for (int col = 0; col < whole; col += kLanes) hn::Store(rows[r].load(col), kFloats, to + col);
      floats[r] = {to};
    }
    multiply_tokens<kTileTokens>(floats, ends.data(), panel, 0, &sums[0][first]);
  }
}

}  // namespace

void multiply_panel(const Panel& panel, PanelSums& sums) {
  switch (panel.matrix.format) {
    case Format::bf16: return multiply_as<PlainRow<hwy::bfloat16_t>>(panel, sums);
    case Format::f16: return multiply_as<PlainRow<hwy::float16_t>>(panel, sums);
    case Format::f32: return multiply_as<PlainRow<float>>(panel, sums);
    case Format::nvfp4: return multiply_as<FourBitRow<Format::nvfp4>>(panel, sums);
    case Format::mxfp4: return multiply_as<FourBitRow<Format::mxfp4>>(panel, sums);
    case Format::int4: return multiply_as<FourBitRow<Format::int4>>(panel, sums);
    case Format::bf16_pair: return multiply_as<ScalarRow>(panel, sums);
    default: return multiply_as<Fp8Row>(panel, sums);
  }
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(multiply_panel);

void multiply_panel(const Panel& panel, PanelSums& sums) {
  HWY_DYNAMIC_DISPATCH(multiply_panel)(panel, sums);
}

}  // namespace expertly::cpu
#endif
