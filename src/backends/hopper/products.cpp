#include "backends/hopper/products.h"

#include "backends/hopper/chain.h"
#include "ops/route.h"

namespace expertly::hopper {
namespace {

// Rows of bytes, with gaps between them.
struct Strided {
  const void* data;
  int64_t count, bytes, stride;

  // It may also be true of rows that only interleave.
  bool overlaps(const Strided& other) const {
    const int64_t apart = static_cast<const std::byte*>(other.data) - static_cast<const std::byte*>(data);
    if (apart < 0) return other.overlaps(*this);
    if (apart >= (count - 1) * stride + bytes) return false;
    return stride != other.stride || apart < bytes || apart + other.bytes > stride;
  }
};

Strided rows_of(const void* data, int tokens, int width, int64_t stride, DType dtype = DType::bf16) {
  const auto size = static_cast<int64_t>(size_of(dtype));
  return {data, tokens, width * size, stride * size};
}
Strided inputs_of(const gpu::Gemm& gemm) {
  return rows_of(gemm.x.data, gemm.tokens, gemm.weights.cols, gemm.x.stride);
}
Strided outputs_of(const gpu::Gemm& gemm) {
  return rows_of(gemm.y.data, gemm.tokens, gemm.weights.rows, gemm.y.stride, gemm.y.dtype);
}

bool disturbs(const gpu::Gemm& gemm, const gpu::Gemm& other) {
  return outputs_of(gemm).overlaps(inputs_of(other)) || outputs_of(gemm).overlaps(outputs_of(other));
}

bool is_plain(const LinearOp& op) {
  return op.tokens > 0 && op.tokens <= kFewTokens && op.weights.experts == 1 && !op.x_rows && !op.by_slices &&
         op.tokens * max(op.x_stride, op.y_stride) <= INT32_MAX;
}

}  // namespace

gpu::Gemm gemm_of(const LinearOp& op) {
  return {op.weights,  op.activation,       op.scale,
          op.tokens,   {op.x, op.x_stride}, {op.y, op.y_dtype, op.y_stride},
          op.by_slices};
}

bool can_share_a_launch(const LinearOp& first, const LinearOp* second) {
  if (!second) return is_plain(first);
  const gpu::Gemm one = gemm_of(first), other = gemm_of(*second);
  return is_plain(first) && is_plain(*second) && !disturbs(one, other) && !disturbs(other, one);
}

bool widen_low_rank(const LinearOp& first, const LinearOp* second) {
  constexpr int kLowRank = 256;
  return second && max(first.weights.cols, second->weights.cols) <= kLowRank;
}

bool fetches_by_halves(const Weights& weights) {
  if (weights.format == Format::mxfp4_fp8) return false;
  return is_four_bit(weights.format) || weights.cols % block_cols(weights.format) == 0;
}

bool can_choose(const RouteOp& op) { return is_plain_top_k(op) && op.experts <= kMaxChosenAmong; }

// One block writes a token's results while others may still read its inputs, so they must not be the same.
bool can_repeat(const NormOp& norm) {
  const bool in_place = norm.y == norm.x || (norm.residual && !norm.earlier_residual);
  return !in_place && !norm.token_ids && norm.width <= 8 * 32 * kNormWarps;
}

bool makes_inputs(const NormOp& norm, const gpu::Gemm& gemm) {
  return gemm.tokens == norm.tokens && gemm.x.data == norm.y && gemm.x.stride == norm.y_stride &&
         gemm.weights.cols == norm.width && gemm.y.expert_stride == 0 &&
         !outputs_of(gemm).overlaps(rows_of(norm.x, norm.tokens, norm.width, norm.x_stride));
}

}  // namespace expertly::hopper
