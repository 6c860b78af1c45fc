// The kernels for a few tokens run most instructions once, and a layer's launches share an instruction cache
// of 128 KiB. A launch fetches the first 64 KiB of its kernel there, used or not, and the rest only on a
// miss. So each kernel has a variant for each set of formats that models use together, and no code for the
// others. rules.cuh does the same for routing and activations.
#pragma once

#include "backends/hopper/choose.cuh"
#include "expertly/error.h"

namespace expertly::hopper {

// Format::fp8 stands for all of its kinds.
template <Format... kFormats>
struct FormatSet {
  EX_HD static constexpr bool has(Format format) { return (matches(kFormats, format) || ...); }

  // With no test, if the formats agree.
  __device__ static bool is_fp8(Format format) {
    return ((kFormats == Format::fp8) && ...) ||
           (((kFormats == Format::fp8) || ...) && expertly::is_fp8(format));
  }

  // Calls body<kFormat>(). The last format needs no test.
  template <class Body>
  __device__ __forceinline__ static void visit(Format format, const Body& body) {
    int left = sizeof...(kFormats);
    (void)(((--left == 0 || matches(kFormats, format)) && (body.template operator()<kFormats>(), true)) ||
           ...);
  }

 private:
  EX_HD static constexpr bool matches(Format own, Format format) {
    return own == Format::fp8 ? expertly::is_fp8(format) : own == format;
  }
};

// Calls body<Formats, kExperts>() with the smallest variant that has both formats, and a Chooser for the
// route. Four-bit checkpoints often keep some layers in BF16. A kernel may have `Smaller` sets too.
template <class... Smaller, class Body>
void with_variant(Format first, Format second, const RouteOp& route, const Body& body) {
  using enum Format;
  const auto try_with = [&]<class Formats>(Formats) {
    if (!Formats::has(first) || !Formats::has(second)) return false;
    with_chooser(route, [&]<int kExperts> { body.template operator()<Formats, kExperts>(); });
    return true;
  };
  const auto offer = [&](auto... variants) {
    if (!(try_with(variants) || ...)) throw Error("no kernel for a few tokens has these weight formats");
  };
  offer(Smaller{}..., FormatSet<bf16>{}, FormatSet<fp8>{}, FormatSet<nvfp4, bf16>{}, FormatSet<mxfp4, bf16>{},
        FormatSet<int4, bf16>{}, FormatSet<fp8, bf16, nvfp4, mxfp4, int4>{});
}

}  // namespace expertly::hopper
