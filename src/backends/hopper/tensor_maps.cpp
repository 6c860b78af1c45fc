#include "backends/hopper/tensor_maps.h"

#include <array>

#include "core/check.h"
#include "core/cuda_api.h"

namespace expertly::hopper {
namespace {

constexpr auto kBytes = CU_TENSOR_MAP_DATA_TYPE_UINT8;
constexpr auto kAtomWords = CU_TENSOR_MAP_DATA_TYPE_UINT64;  // the only type here that is not swizzled

template <size_t kAxes>
CUtensorMap encode(const void* data, CUtensorMapDataType type, const std::array<uint64_t, kAxes>& sizes,
                   const std::array<uint64_t, kAxes - 1>& strides, const std::array<uint32_t, kAxes>& box,
                   CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  constexpr std::array<uint32_t, 5> kEveryElement = {1, 1, 1, 1, 1};
  CUtensorMap map{};
  check_cuda(EX_DRIVER(cuTensorMapEncodeTiled)(
                 &map, type, kAxes, const_cast<void*>(data), sizes.data(), strides.data(), box.data(),
                 kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                 type == kAtomWords ? CU_TENSOR_MAP_SWIZZLE_NONE : swizzle,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
             "cuTensorMapEncodeTiled");
  return map;
}

void check_bit_order(const Weights& weights) {
  const bool fp4 = weights.format == Format::nvfp4 || weights.format == Format::mxfp4;
  EX_CHECK(weights.scattered == fp4, "these {} weights were laid out for another backend",
           name_of(weights.format));
}

}  // namespace

CUtensorMap map_weights(const Weights& weights, int box_rows, int box_blocks) {
  check_bit_order(weights);
  const bool four_bit = is_four_bit(weights.format);
  const bool by_strips = mapped_by_strips(weights);
  // A four-bit strip is one line of memory; in the other formats, each row is.
  const uint64_t line_bytes = weights.bytes_of_rows(1);
  const uint32_t strip_lines = four_bit ? 1 : Atom::kRows;
  const uint64_t matrix_bytes = weights.bytes_of_rows(weights.rows);
  const auto parts = static_cast<uint32_t>(weights.parts);
  const auto rows = static_cast<uint32_t>(weights.rows);
  const auto tile_rows = static_cast<uint32_t>(box_rows);

  const std::array<uint64_t, 5> sizes = {
      four_bit ? line_bytes / 8 : line_bytes, by_strips ? strip_lines : rows, parts,
      by_strips ? ceil_div(rows, Atom::kRows) : 1, static_cast<uint64_t>(weights.experts)};
  const std::array<uint64_t, 4> strides = {line_bytes, matrix_bytes, line_bytes * strip_lines,
                                           matrix_bytes * parts};
  const std::array<uint32_t, 5> box = {
      static_cast<uint32_t>(mapped_block_size(weights.format) * (four_bit ? box_blocks : 1)),
      by_strips ? strip_lines : tile_rows, parts, by_strips ? tile_rows / (Atom::kRows * parts) : 1, 1};
  return encode(weights.codes, four_bit ? kAtomWords : kBytes, sizes, strides, box);
}

CUtensorMap map_half_strips(const Weights& weights, int box_blocks) {
  check_bit_order(weights);
  const bool four_bit = is_four_bit(weights.format);
  const uint32_t block = mapped_block_size(weights.format);
  const uint64_t block_bytes = four_bit ? 8 * block : block;
  const uint64_t line_bytes = weights.bytes_of_rows(1);
  const uint64_t lines = weights.bytes_of_rows(weights.rows) / line_bytes * weights.parts * weights.experts;
  return encode<3>(weights.codes, four_bit ? kAtomWords : kBytes, {block, lines, line_bytes / block_bytes},
                   {line_bytes, block_bytes}, {block, four_bit ? 1U : 8U, static_cast<uint32_t>(box_blocks)});
}

CUtensorMap map_tokens(const void* data, int tokens, uint64_t row_bytes, uint64_t stride) {
  return encode<2>(data, kBytes, {row_bytes, static_cast<uint64_t>(tokens)}, {stride},
                   {kBlockBytes, kBoxTokens});
}

CUtensorMap map_outputs(const gpu::Gemm& gemm, int box_tokens) {
  const gpu::Gemm::Output& y = gemm.y;
  const bool gated = gemm.weights.parts > 1;
  const uint64_t row_bytes = sizeof(bf16) * y.stride;
  const auto size = [](int value) { return static_cast<uint32_t>(value); };
  return encode<4>(
      static_cast<const bf16*>(y.data) - box_tokens * y.stride, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
      {size(gemm.weights.rows), size(box_tokens), size(gemm.tokens + 1), size(gemm.weights.experts)},
      {row_bytes, row_bytes, sizeof(bf16) * y.expert_stride},
      {size(output_box_columns(gated)), size(box_tokens), 1, 1},
      gated ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

bool can_map_outputs(const gpu::Gemm& gemm) {
  const gpu::Gemm::Output& y = gemm.y;
  const uint64_t steps = sizeof(bf16) * (gemm.weights.rows | y.stride | y.expert_stride);
  return y.dtype == DType::bf16 && (reinterpret_cast<uintptr_t>(y.data) | steps) % 16 == 0 && y.stride > 0 &&
         y.expert_stride >= 0;
}

CUtensorMap map_rows(const bf16* data, int64_t columns, Axis inner, Axis outer) {
  const auto size = [](int64_t value) { return static_cast<uint64_t>(value); };
  return encode<3>(
      data, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, {size(columns), size(inner.size), size(outer.size)},
      {sizeof(bf16) * inner.stride, sizeof(bf16) * outer.stride},
      {kBlockBytes / sizeof(bf16), static_cast<uint32_t>(inner.box), static_cast<uint32_t>(outer.box)});
}

}  // namespace expertly::hopper
