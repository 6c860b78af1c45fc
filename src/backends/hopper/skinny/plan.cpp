#include "backends/hopper/skinny/plan.h"

#include "backends/hopper/skinny/layout.h"
#include "core/cuda_api.h"
#include "ops/route.h"

namespace expertly::hopper::skinny {
namespace {

constexpr int kLowRank = 256;

Problem problem_of(const LinearOp& op) {
  return {.gemm = {op.weights,
                   op.activation,
                   op.scale,
                   op.tokens,
                   {op.x, op.x_stride},
                   {op.y, op.y_dtype, op.y_stride}}};
}

Problem routed(const LinearOp& op, int pairs_per_row) {
  Problem problem = problem_of(op);
  problem.routed = true;
  problem.pairs_per_row = pairs_per_row;
  return problem;
}

bool is_plain(const LinearOp& op) {
  return op.tokens > 0 && op.tokens <= kMaxTokens && op.weights.experts == 1 && !op.x_rows &&
         op.tokens * max(op.x_stride, op.y_stride) <= INT32_MAX;
}

// Blocks that share the tokens out read the weights more than once, which pays only for a small matrix.
bool is_quick(const Problem& problem) {
  return problem.blocks == problem.row_blocks ||
         problem.row_tiles * problem.tile_strips <= 2 * problem.row_blocks;
}

// Past these limits, mega was quicker on an H200. Its independent thread blocks expand four-bit weights
// faster.
bool is_quick(const ExpertsOp& op) {
  const bool four_bit = is_four_bit(op.up.format);
  const double mean_tokens = static_cast<double>(op.pairs()) / op.up.experts;
  return (op.tokens == 1 || mean_tokens <= (four_bit ? 1.5 : 8)) && (!four_bit || op.up.cols <= 3072);
}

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

// Whether every block can choose the experts for itself, in less time than a kernel of its own would take.
bool can_choose(const RouteOp& op) {
  return op.rule.top_groups >= op.rule.groups && op.rule.scoring != Routing::Scoring::sparse_mixer &&
         !op.ids_given && op.experts <= kMaxChosenAmong && op.tokens <= 2 * kThreads / 32;
}

}  // namespace

std::optional<Params> plan_products(const LinearOp& first, const LinearOp* second) {
  if (!is_plain(first) || (second && !is_plain(*second)) || first.tokens > kMaxBandTokens) return {};
  Params params{.problems = {problem_of(first), second ? problem_of(*second) : Problem{}}};
  auto& [one, other] = params.problems;
  if (second && (disturbs(one.gemm, other.gemm) || disturbs(other.gemm, one.gemm))) return {};
  // Products that widen a low-rank projection are all latency, so they start beside the launch that makes it.
  // They leave half of the SMs to the launch after them.
  params.leads = !second || max(first.weights.cols, second->weights.cols) > kLowRank;
  if (!lay_out(params, multiprocessor_count() / (params.leads ? 1 : 2)) || !is_quick(one)) return {};
  return params;
}

std::optional<Params> plan_router(const LinearOp& op) {
  Params params{.leads = false, .problems = {problem_of(op)}};
  if (!is_plain(op) || !lay_out(params, multiprocessor_count()) || !is_quick(params.problems[0])) return {};
  return params;
}

// One block writes a token's results while others may still read its inputs, so they must not be the same.
bool take_in(Params& params, const NormOp& norm) {
  const bool in_place = norm.y == norm.x || (norm.residual && !norm.earlier_residual);
  if (in_place || norm.token_ids || norm.width > kMaxNormWidth) return false;
  for (const Problem& problem : params.problems) {
    const gpu::Gemm& gemm = problem.gemm;
    if (problem.blocks == 0) continue;
    if (problem.band_tokens > kMaxNormTokens || gemm.tokens != norm.tokens || gemm.x.data != norm.y ||
        gemm.x.stride != norm.y_stride || gemm.weights.cols != norm.width ||
        outputs_of(gemm).overlaps(rows_of(norm.x, norm.tokens, norm.width, norm.x_stride)))
      return false;
  }
  params.norm = norm;
  return true;
}

LayerPlan::LayerPlan(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  const int tokens = min(experts.tokens, kMaxTokens);
  const int pairs = tokens * experts.top_k;
  bf16* inner = scratch.take<bf16>(size_t{1} * pairs * experts.up.rows);
  bf16* outputs = scratch.take<bf16>(size_t{1} * pairs * experts.down.rows);
  combine = {experts, outputs};
  up = {.kind = Params::Kind::up,
        .problems = {routed(product(experts.up, pairs, experts.x, inner, experts.activation), experts.top_k)},
        .route = op.route.value_or(RouteOp{.ids = const_cast<int*>(experts.ids)})};
  up.route.tokens = tokens;
  if (op.route) {
    router = router_product(up.route, scratch);
    if (can_choose(up.route)) up.logits = static_cast<const float*>(router->y);
  }
  down = up;
  down.kind = Params::Kind::down;
  down.leads = false;
  down.problems[0] = routed(product(experts.down, pairs, inner, outputs), 1);
  if (const auto& shared = op.shared; shared && shared->y == experts.shared) {
    bf16* shared_inner = scratch.take<bf16>(size_t{1} * tokens * shared->up.rows);
    up.problems[1] = problem_of(product(shared->up, tokens, shared->x, shared_inner, shared->activation));
    down.problems[1] = problem_of(product(shared->down, tokens, shared_inner, shared->y));
    holds_shared = true;
  }
}

std::optional<LayerPlan> LayerPlan::of(Carver& scratch, const MoeOp& op) {
  const ExpertsOp& experts = op.experts;
  if (experts.tokens == 0 || experts.tokens > kMaxTokens || experts.weight_on_input || !is_quick(experts))
    return {};
  const LayerPlan blank(scratch, op);
  for (const bool holds_shared : {blank.holds_shared, false}) {
    LayerPlan plan = blank;
    plan.holds_shared = holds_shared;
    if (!holds_shared) plan.up.problems[1] = plan.down.problems[1] = {};
    if (lay_out(plan.up, multiprocessor_count()) && lay_out(plan.down, multiprocessor_count())) return plan;
  }
  return {};
}

}  // namespace expertly::hopper::skinny
