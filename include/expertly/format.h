#pragma once

#include <cstdint>
#include <string_view>

namespace expertly {

// How a weight matrix is held in memory. docs/quantization.md has the layouts.
enum class Format : uint8_t {
  bf16,
  fp8,          // E4M3, one float scale for each 128x128 block
  fp8_ue8m0,    // the same, with scales that are powers of two
  fp8_channel,  // E4M3, one scale for each row
  fp8_tensor,   // E4M3, one scale for the matrix
  nvfp4,        // E2M1, an E4M3 scale for each 16 weights and a float one for the matrix
  mxfp4,        // E2M1, a power of two for each 32 weights
  int4,         // -8..7, a BF16 scale for each 32 weights

  // The rest are the library's own, and no option takes them.
  f16,  // f16 and f32 serve vectors, and tensors borrowed on the CPU
  f32,
  bf16_pair,  // a BF16 value plus a BF16 remainder: float32 routers on tensor cores
  mxfp4_fp8,  // MXFP4 as the kernels see it when the activations are FP8
};

std::string_view name_of(Format format);

// One that options take, spelt with dashes: "bf16", "fp8-ue8m0", "nvfp4".
Format parse_format(std::string_view name);

}  // namespace expertly
