// Products with weights that lie in plain rows. They keep their format, and become floats a vector at a time.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/matmul.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {
namespace {

// The sums and their operands must fit in the vector registers. A tile's rows stay in the nearest cache and
// its tokens do not, so it has more of the first.
constexpr int kTileRows = 6;
constexpr int kTileTokens = EX_AVX512 || HWY_ARCH_ARM ? 4 : 2;
static_assert(kPanelRows % kTileRows == 0);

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

// AVX-512 BF16 multiplies a word's two halves at once, so a row is read as half as many floats.
struct PairedRow : PlainRow<float> {
  static PairedRow of(const Weights& matrix, int row) {
    return {{reinterpret_cast<const float*>(matrix.codes + matrix.bytes_of_rows(row))}};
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

  HWY_INLINE Vector load(int col) const {
    return load_fp8<MiniFloat<4, 3>>(codes + col,
                                     scales[static_cast<unsigned>(col) / kScaleBlock & block_mask]);
  }
};

// Any format, slowly: for the ends of rows.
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

template <class Row>
using Rows = std::array<Row, kTileRows>;

// kTileRows rows, and what is needed to finish them.
template <class Row>
struct RowTile {
  Rows<Row> rows;
  int words;              // in a token
  const float* ends;      // the last, partial vector of each row
  const std::byte* next;  // the weights after these, which are fetched meanwhile
  int64_t bytes;          // of these, and of those
};

// Sums are finished in fours, so two tokens' last rows go together.
template <int kTokens>
HWY_INLINE void store_tile(const Vector (&sums)[kTokens][kTileRows], float* out) {
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t)
    store_sums(sums[t][0], sums[t][1], sums[t][2], sums[t][3], out + t * kPanelRows);
#pragma GCC unroll 2
  for (int t = 0; t < kTokens; t += 2) {
    const int other = min(t + 1, kTokens - 1);
    float last[4];
    store_sums(sums[t][4], sums[t][5], sums[other][4], sums[other][5], last);
    std::copy_n(last, 2, out + t * kPanelRows + 4);
    std::copy_n(last + 2, 2, out + other * kPanelRows + 4);
  }
}

template <int kTokens, class Row>
HWY_NOINLINE void multiply_tokens(const RowTile<Row>& tile, const Panel& panel, int first_token, float* out) {
  // A single token waits for memory, which is faster with two streams than with six.
  constexpr int kRowsAtOnce = kTokens == 1 ? 2 : kTileRows;
  constexpr int kFetchLevel = kTokens == 1 ? 3 : 2;
  const Rows<Row> rows = tile.rows;
  const int whole = tile.words / kLanes * kLanes;
  // Spread over all the tokens' steps, so that the memory stays busy as long as the multipliers do.
  const int64_t steps =
      int64_t{max(panel.tokens / kTokens, 1)} * max(whole / kLanes, 1) * (kTileRows / kRowsAtOnce);
  const int64_t fetch_step = first_token == 0 ? ceil_div(tile.bytes, steps) : 0;
  const std::byte* fetch = tile.next;

  for (; first_token + kTokens <= panel.tokens; first_token += kTokens) {
    std::array<const float*, kTokens> x{};
    std::copy_n(panel.x + first_token, kTokens, x.begin());
    Vector sums[kTokens][kTileRows];
#pragma GCC unroll 24
    for (int i = 0; i < kTokens * kTileRows; ++i) sums[i / kTileRows][i % kTileRows] = hn::Zero(kFloats);
#pragma GCC unroll 3
    for (int first = 0; first < kTileRows; first += kRowsAtOnce) {
      const auto accumulate = [&](int col, const auto& load) HWY_ATTR {
        Vector values[kTokens];
#pragma GCC unroll 4
        for (int t = 0; t < kTokens; ++t) values[t] = hn::LoadU(kFloats, x[t] + col);
#pragma GCC unroll 6
        for (int r = first; r < first + kRowsAtOnce; ++r) {
          const Vector weights = load(r);
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t)
            sums[t][r] = multiply_add<std::is_same_v<Row, PairedRow>>(weights, values[t], sums[t][r]);
        }
      };
      for (int col = 0; col < whole; col += kLanes, fetch += fetch_step) {
        for (int64_t line = 0; line < fetch_step; line += kCacheLine)
          __builtin_prefetch(fetch + line, 0, kFetchLevel);
        accumulate(col, [&](int r) HWY_ATTR { return rows[r].load(col); });
      }
      if (whole < tile.words)
        accumulate(whole, [&](int r) HWY_ATTR { return hn::LoadU(kFloats, tile.ends + r * kLanes); });
    }
    store_tile(sums, out + first_token * kPanelRows);
  }
  if constexpr (kTokens > 1) {
    if (first_token < panel.tokens) multiply_tokens<kTokens - 1>(tile, panel, first_token, out);
  }
}

template <class Row, bool kQuantized = false>
void multiply_as(const Panel& panel, PanelSums& sums) {
  constexpr bool kPaired = std::is_same_v<Row, PairedRow>;
  const Weights& matrix = panel.matrix;
  const int words = kPaired ? matrix.cols / 2 : matrix.cols;
  const int whole = words / kLanes * kLanes;
  // With many tokens, a quantised row is decoded once, not once for each tile of them.
  const bool decode_first = kQuantized && panel.tokens > 2 * kTileTokens;
  thread_local std::vector<float> decoded;
  if (decode_first) decoded.resize(static_cast<size_t>(kTileRows) * whole + kMaxLanes);

  const int64_t tile_bytes = matrix.bytes_of_rows(kTileRows);
  const std::byte* start = matrix.codes + matrix.bytes_of_rows(panel.first_row);
  for (int first = 0; first < panel.rows; first += kTileRows) {
    std::array<float, size_t{kTileRows} * kLanes> ends{};
    RowTile<Row> tile{{}, words, ends.data(), start + (first / kTileRows + 1) * tile_bytes, tile_bytes};
    for (int r = 0; r < kTileRows; ++r) {
      const int row = panel.first_row + min(first + r, panel.rows - 1);
      tile.rows[r] = Row::of(matrix, row);
      if constexpr (kPaired) {
        std::memcpy(&ends[r * kLanes], tile.rows[r].elements + whole, (words - whole) * sizeof(float));
      } else if (whole < words) {
        hn::StoreU(ScalarRow::of(matrix, row).load(whole), kFloats, &ends[r * kLanes]);
      }
    }
    if (panel.tokens == 1) {
      multiply_tokens<1>(tile, panel, 0, &sums[0][first]);
      continue;
    }
    if (!decode_first) {
      multiply_tokens<kTileTokens>(tile, panel, 0, &sums[0][first]);
      continue;
    }
    RowTile<PlainRow<float>> floats{{}, words, tile.ends, tile.next, tile.bytes};
    float* to = align_to_line(decoded.data());
    for (int r = 0; r < kTileRows; ++r, to += whole) {
      for (int col = 0; col < whole; col += kLanes) hn::Store(tile.rows[r].load(col), kFloats, to + col);
      floats.rows[r] = {to};
    }
    multiply_tokens<kTileTokens>(floats, panel, 0, &sums[0][first]);
  }
}

}  // namespace

bool multiplies_pairs() {
#if EX_AVX512
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void multiply_rows(const Panel& panel, PanelSums& sums) {
#if EX_AVX512
  if (takes_pairs(panel.matrix)) return multiply_as<PairedRow>(panel, sums);
#endif
  switch (panel.matrix.format) {
    case Format::bf16: return multiply_as<PlainRow<hwy::bfloat16_t>>(panel, sums);
    case Format::f16: return multiply_as<PlainRow<hwy::float16_t>>(panel, sums);
    case Format::f32: return multiply_as<PlainRow<float>>(panel, sums);
    case Format::bf16_pair: return multiply_as<ScalarRow, true>(panel, sums);
    default: return multiply_as<Fp8Row, true>(panel, sums);
  }
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(multiplies_pairs);
HWY_EXPORT(multiply_rows);

bool takes_pairs(const Weights& weights) {
  return (weights.format == Format::bf16 || is_four_bit(weights.format)) && weights.cols % 2 == 0 &&
         HWY_DYNAMIC_DISPATCH(multiplies_pairs)();
}

void multiply_panel(const Panel& panel, PanelSums& sums) {
  if (is_four_bit(panel.matrix.format)) return multiply_four_bit(panel, sums);
  HWY_DYNAMIC_DISPATCH(multiply_rows)(panel, sums);
}

}  // namespace expertly::cpu
#endif
