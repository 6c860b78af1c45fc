// Products with four-bit weights. Each 128-bit block of a vector serves one row, so the codes load as they
// lie and expand with no move between blocks. A scale multiplies its group's sum, not its weights.
#include <array>
#include <type_traits>

#include "backends/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/four_bit.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_SCALAR
void multiply_four_bit(const Panel& panel, PanelSums& sums) {
  for (int i = 0; i < panel.tokens * panel.rows; ++i) {
    const int token = i / panel.rows;
    const int row = i % panel.rows;
    sums[token][row] = 0;
    for (int col = 0; col < panel.matrix.cols; ++col)
      sums[token][row] += panel.matrix.at(panel.first_row + row, col) * panel.x[token][col];
  }
}
#else
namespace {

constexpr hn::Repartition<uint8_t, Floats> kBytes;
constexpr hn::RebindToUnsigned<Floats> kWords;
using Bytes = hn::Vec<decltype(kBytes)>;

constexpr int kBlockBytes = 16;
constexpr int kBlockLanes = 4;
constexpr int kVectorRows = kLanes / kBlockLanes;
constexpr int kStripVectors = Atom::kRows / kVectorRows;
// The vectors of rows that are expanded together, and stay in registers while the tokens pass.
constexpr int kTileVectors = EX_AVX512 || HWY_ARCH_ARM ? 2 : 1;
constexpr int kFetchAhead = 8192;  // bytes

struct Tables {
  std::array<uint16_t, 32> values;                         // of each code, as BF16, twice over
  std::array<uint8_t, 16> low_bytes, high_bytes;           // of those
  std::array<uint8_t, Atom::kRows * kBlockBytes> spreads;  // moves each row's scales to the top of its lanes

  explicit Tables(Format format) {
    for (uint32_t i = 0; i < values.size(); ++i) {
      const uint32_t code = i % 16;
      values[i] = bf16(format == Format::int4 ? from_int4(code) : from_e2m1(code)).bits;
      low_bytes[code] = values[i] & 255;
      high_bytes[code] = values[i] >> 8;
    }
    const int size = Atom::scale_size(format);
    for (int i = 0; i < std::ssize(spreads); ++i) {
      const int col = i / 4 % kBlockLanes * Atom::kCols / kBlockLanes;
      const int scale =
          i / kBlockBytes * Atom::row_scale_bytes(format) + col / Atom::scale_cols(format) * size;
      const int byte = i % 4 - (4 - size);
      spreads[i] = byte < 0 ? 0x80 : (scale + byte) % kBlockBytes;
    }
  }
};

// Lane i of a row's block gets the scale of the atom's columns from 16 i on.
template <Format kFormat>
HWY_INLINE Vector load_scales(const uint8_t* atom, int row, const Tables& tables) {
  const int block = row * Atom::row_scale_bytes(kFormat) / kBlockBytes * kBlockBytes;
  const auto tops =
      hn::BitCast(kWords, hn::TableLookupBytesOr0(hn::LoadDup128(kBytes, atom + Atom::kCodeBytes + block),
                                                  hn::LoadU(kBytes, &tables.spreads[row * kBlockBytes])));
  if constexpr (kFormat == Format::int4) return hn::BitCast(kFloats, tops);
  if constexpr (kFormat == Format::mxfp4) return hn::BitCast(kFloats, hn::ShiftRight<1>(tops));
  // Read as if it were normal, a subnormal E4M3 lies half-way between its value and the least normal one.
  const Vector normal = hn::BitCast(kFloats, hn::Add(hn::ShiftRight<4>(tops), hn::Set(kWords, 120U << 23)));
  return hn::Min(normal, hn::MulAdd(normal, hn::Set(kFloats, 2), hn::Set(kFloats, -0x1p-6F)));
}

// An expander turns a group's codes into kSteps vectors, whose blocks hold its columns in order.

struct ToFloats {
  static constexpr bool kPaired = false;
  static constexpr int kSteps = 8;

  HWY_INLINE static void expand(Bytes codes, const Tables& tables, Vector* steps) {
    // Eight columns end up as the low halves of four words, and then as the high halves.
    alignas(16) static constexpr uint8_t kOrder[] = {0, 8, 2, 10, 4, 12, 6, 14, 1, 9, 3, 11, 5, 13, 7, 15};
    const Bytes ordered = hn::TableLookupBytes(codes, hn::LoadDup128(kBytes, kOrder));
    const auto split = [&](Bytes pairs, int step) HWY_ATTR {
      steps[step] = hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(kWords, pairs)));
      steps[step + 1] =
          hn::BitCast(kFloats, hn::And(hn::BitCast(kWords, pairs), hn::Set(kWords, 0xFFFF0000)));
    };
    const auto look_up = [&](Bytes nibbles, int step) HWY_ATTR {
      const Bytes low = hn::TableLookupBytes(hn::LoadDup128(kBytes, tables.low_bytes.data()), nibbles);
      const Bytes high = hn::TableLookupBytes(hn::LoadDup128(kBytes, tables.high_bytes.data()), nibbles);
      split(hn::InterleaveLower(kBytes, low, high), step);
      split(hn::InterleaveUpper(kBytes, low, high), step + kSteps / 2);
    };
    look_up(hn::And(ordered, hn::Set(kBytes, 15)), 0);
    look_up(hn::ShiftRight<4>(ordered), 2);
  }
};

#if EX_AVX512
struct ToPairs {
  static constexpr bool kPaired = true;
  static constexpr int kSteps = 4;

  // The permutation reads five bits, and the table ignores the fifth.
  HWY_INLINE static void expand(Bytes codes, const Tables& tables, Vector* steps) {
    const __m512i values = _mm512_loadu_si512(tables.values.data());
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) {
      const __m512i nibbles = step == 0 ? codes.raw : _mm512_srli_epi16(codes.raw, 4 * step);
      steps[step] = {_mm512_castsi512_ps(_mm512_permutexvar_epi16(nibbles, values))};
    }
  }
};
#endif

// One strip's sums, four lanes for each row and token. A single token's stay in registers.
template <Format kFormat, class Expander, int kMaxTokens>
class Strip {
 public:
  HWY_INLINE Strip(const Panel& panel, const Tables& tables)
      : tables_(tables), x_(panel.x), tokens_(kMaxTokens == 1 ? 1 : panel.tokens) {
    for (int t = 0; t < tokens_; ++t) {
#pragma GCC unroll 8
      for (Vector& sum : sums_[t]) sum = hn::Zero(kFloats);
    }
  }

  HWY_INLINE void add_atom(const uint8_t* atom, int first_group, bool both_groups) {
#pragma GCC unroll 8
    for (int first = 0; first < kStripVectors; first += kTileVectors) {
      Vector scales[kTileVectors];
#pragma GCC unroll 2
      for (int v = 0; v < kTileVectors; ++v)
        scales[v] = load_scales<kFormat>(atom, (first + v) * kVectorRows, tables_);
      add_group<0>(atom, first, scales, first_group);
      if (both_groups) add_group<1>(atom, first, scales, first_group);
    }
  }

  HWY_INLINE void store(const float* row_scales, int rows, int first_row, PanelSums& out) const {
    for (int t = 0; t < tokens_; ++t) {
      std::array<float, size_t{Atom::kRows} * kBlockLanes> lanes;
#pragma GCC unroll 8
      for (int v = 0; v < kStripVectors; ++v) {
        const Vector halves = hn::Add(sums_[t][v], hn::Shuffle1032(sums_[t][v]));
        hn::StoreU(hn::Add(halves, hn::Shuffle2301(halves)), kFloats, &lanes[v * kLanes]);
      }
      for (int r = 0; r < rows; ++r)
        out[t][first_row + r] = lanes[r * kBlockLanes] * (has_row_scales(kFormat) ? row_scales[r] : 1);
    }
  }

 private:
  static constexpr int kSteps = Expander::kSteps;
  static constexpr int kStepsPerScale = kSteps * Atom::scale_cols(kFormat) / Atom::kGroupCols;

  template <int kGroup>
  HWY_INLINE void add_group(const uint8_t* atom, int first, const Vector* atom_scales, int first_group) {
    Vector weights[kTileVectors][kSteps];
    Vector scales[kTileVectors][2];
#pragma GCC unroll 2
    for (int v = 0; v < kTileVectors; ++v) {
      const uint8_t* codes = atom + (kGroup * Atom::kRows + (first + v) * kVectorRows) * Atom::kGroupBytes;
      Expander::expand(hn::LoadU(kBytes, codes), tables_, weights[v]);
      scales[v][0] = hn::Broadcast<2 * kGroup>(atom_scales[v]);
      scales[v][1] = hn::Broadcast<2 * kGroup + 1>(atom_scales[v]);
    }
    const int word = (first_group + kGroup) * kSteps * kBlockLanes;
    for (int t = 0; t < tokens_; ++t) {
      const float* x = x_[t] + word;
      Vector totals[kTileVectors];
      Vector partials[kTileVectors];
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) {
        const Vector values = hn::LoadDup128(kFloats, x + step * kBlockLanes);
#pragma GCC unroll 2
        for (int v = 0; v < kTileVectors; ++v) {
          if (step == 0) totals[v] = sums_[t][first + v];
          if (step % kStepsPerScale == 0) partials[v] = hn::Zero(kFloats);
          partials[v] = multiply_add<Expander::kPaired>(weights[v][step], values, partials[v]);
          if ((step + 1) % kStepsPerScale == 0)
            totals[v] = hn::MulAdd(partials[v], scales[v][step / kStepsPerScale], totals[v]);
          if (step + 1 == kSteps) sums_[t][first + v] = totals[v];
        }
      }
    }
  }

  const Tables& tables_;
  const float* const* x_;
  int tokens_;
  Vector sums_[kMaxTokens][kStripVectors];
};

template <Format kFormat, class Expander, int kMaxTokens>
HWY_NOINLINE void multiply_strips(const Panel& panel, PanelSums& sums) {
  static const Tables tables(kFormat);
  constexpr int kAtomBytes = Atom::bytes(kFormat);
  const Weights& matrix = panel.matrix;
  const int groups = ceil_div(matrix.cols, Atom::kGroupCols);
  const auto* atom = reinterpret_cast<const uint8_t*>(matrix.atom(panel.first_row, 0));
  for (int first = 0; first < panel.rows; first += Atom::kRows) {
    Strip<kFormat, Expander, kMaxTokens> strip(panel, tables);
    for (int group = 0; group < groups; group += 2, atom += kAtomBytes) {
#pragma GCC unroll 5
      for (int line = 0; line < kAtomBytes; line += kCacheLine)
        __builtin_prefetch(atom + kFetchAhead + line, 0, 2);
      strip.add_atom(atom, group, group + 1 < groups);
    }
    strip.store(matrix.scales + panel.first_row + first, min(Atom::kRows, panel.rows - first), first, sums);
  }
}

template <Format kFormat, class Expander>
void multiply_with(const Panel& panel, PanelSums& sums) {
  if (panel.tokens == 1) return multiply_strips<kFormat, Expander, 1>(panel, sums);
  multiply_strips<kFormat, Expander, kPanelTokens>(panel, sums);
}

template <Format kFormat>
void multiply_as(const Panel& panel, PanelSums& sums) {
#if EX_AVX512
  if (takes_pairs(panel.matrix)) return multiply_with<kFormat, ToPairs>(panel, sums);
#endif
  multiply_with<kFormat, ToFloats>(panel, sums);
}

}  // namespace

void multiply_four_bit(const Panel& panel, PanelSums& sums) {
  switch (panel.matrix.format) {
    case Format::nvfp4: return multiply_as<Format::nvfp4>(panel, sums);
    case Format::int4: return multiply_as<Format::int4>(panel, sums);
    default: return multiply_as<Format::mxfp4>(panel, sums);
  }
}
#endif

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(multiply_four_bit);

void multiply_four_bit(const Panel& panel, PanelSums& sums) {
  HWY_DYNAMIC_DISPATCH(multiply_four_bit)(panel, sums);
}

}  // namespace expertly::cpu
#endif
