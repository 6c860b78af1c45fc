// What the kernels share. Highway includes it once for each instruction set, so its guard toggles.
#if defined(EX_CPU_VECTORS_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef EX_CPU_VECTORS_TOGGLE
#undef EX_CPU_VECTORS_TOGGLE
#else
#define EX_CPU_VECTORS_TOGGLE
#endif

#include <hwy/highway.h>

#include <array>

#include "backends/cpu/kernels.h"

#undef EX_AVX512
#define EX_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
constexpr int kCacheLine = 64;

HWY_INLINE float* align_to_line(float* floats) {
  return reinterpret_cast<float*>(round_up(reinterpret_cast<uintptr_t>(floats), kCacheLine));
}

// Moved into the low exponents of a float16, a MiniFloat keeps its meaning but for the bias, subnormals
// included.
template <class Float>
HWY_INLINE Vector load_fp8(const int8_t* codes, float scale) {
  constexpr int kShift = Float::kDropped - 13;
  const hn::Rebind<int16_t, Floats> halves;
  const auto widened = hn::PromoteTo(halves, hn::LoadU(hn::Rebind<int8_t, Floats>(), codes));
  const auto moved =
      hn::And(hn::ShiftLeft<kShift>(widened), hn::Set(halves, static_cast<int16_t>(0x8000 | 0x7F << kShift)));
  const Vector values = hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), moved));
  return hn::Mul(values, hn::Set(kFloats, (1 << (15 - Float::kBias)) * scale));
}

// Each lane of both factors holds a float or, if kPaired, two BF16 values.
template <bool kPaired>
HWY_INLINE Vector multiply_add(Vector weights, Vector x, Vector sum) {
#if EX_AVX512
  if constexpr (kPaired) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(x.raw));  // Highway 1.0 lacks it
    return sum;
  }
#endif
  return hn::MulAdd(weights, x, sum);
}

// Adds up the lanes of each of four vectors, all in the same order.
HWY_INLINE void store_sums(Vector a, Vector b, Vector c, Vector d, float* out) {
#if HWY_TARGET == HWY_SCALAR
  for (const Vector sum : {a, b, c, d}) *out++ = hn::GetLane(sum);
#else
  const auto fold = [](Vector x, Vector y) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(kFloats, x, y), hn::InterleaveUpper(kFloats, x, y));
  };
  std::array<float, kLanes> blocks{};
  hn::StoreU(fold(fold(a, c), fold(b, d)), kFloats, blocks.data());
  const hn::FixedTag<float, 4> four;
  auto total = hn::LoadU(four, blocks.data());
  for (int first = 4; first < kLanes; first += 4) total = hn::Add(total, hn::LoadU(four, &blocks[first]));
  hn::StoreU(total, four, out);
#endif
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
