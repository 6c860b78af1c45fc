// What the products share. Highway includes it once for each instruction set, so its guard toggles.
#if defined(EX_CPU_VECTORS_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef EX_CPU_VECTORS_TOGGLE
#undef EX_CPU_VECTORS_TOGGLE
#else
#define EX_CPU_VECTORS_TOGGLE
#endif

#include <hwy/highway.h>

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

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
