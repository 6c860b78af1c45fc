#pragma once

#include "backends/cuda/gpu_backend.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

// Format::fp8 stands for all the FP8 formats. gemm.cu is compiled once for each of the five.
template <Format kFormat>
void launch_gemm(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream);

// The backend with its choice of form fixed, for tests and benchmarks.
const Backend& backend_with(Form form);

}  // namespace expertly::hopper
