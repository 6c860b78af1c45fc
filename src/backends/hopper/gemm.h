#pragma once

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// Calls body<kFormat>() with the format whose kernels serve this one. CMake compiles them once for each such
// format.
template <class Body>
void with_kernel_format(Format format, const Body& body) {
  if (is_fp8(format)) return body.template operator()<Format::fp8>();
  switch (format) {
    case Format::nvfp4: return body.template operator()<Format::nvfp4>();
    case Format::mxfp4: return body.template operator()<Format::mxfp4>();
    case Format::mxfp4_fp8: return body.template operator()<Format::mxfp4_fp8>();
    case Format::int4: return body.template operator()<Format::int4>();
    default: return body.template operator()<Format::bf16>();
  }
}

template <class Body>
void with_form(Form form, const Body& body) {
  switch (form) {
    case Form::streaming: return body.template operator()<Form::streaming>();
    case Form::medium: return body.template operator()<Form::medium>();
    case Form::large: return body.template operator()<Form::large>();
  }
}

template <Format kFormat>
void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream);

}  // namespace expertly::hopper
