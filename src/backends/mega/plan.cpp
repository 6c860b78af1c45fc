#include "backends/mega/plan.h"

#include <array>

#include "backends/hopper/tiling.h"
#include "backends/mega/tasks.h"
#include "ops/route.h"

namespace expertly::mega {

namespace {

// The experts' work at its largest: when all ranks' tokens choose them.
ExpertsOp work_of(const MoeOp& op) {
  if (!op.peers) return op.experts;
  const Peers& peers = *op.peers;
  return {.up = op.experts.up,
          .down = op.experts.down,
          .activation = op.experts.activation,
          .top_k = op.experts.top_k,
          .tokens = peers.most_tokens * peers.size,
          .ids = peers.at<int>(peers.rank, peers.layout.ids)};
}

// Makes the plan's GEMMs read and write pulled rows, and its other phases serve the rank's own tokens.
Exchange connect(gpu::ExpertsPlan& plan, Carver& scratch, const ExpertsOp& own, const Peers& peers) {
  const int width = own.up.cols;
  const bool fp8 = takes_fp8_tokens(own.up.format);
  plan.weigh = gpu::weighing(scratch, own);
  const bf16* x = own.weight_on_input ? plan.weigh.y : own.x;
  const int rows = own.weight_on_input ? plan.weigh.pairs : own.tokens;
  const int row_scales = fp8 ? ceil_div(width, kScaleBlock) : 0;
  const Exchange exchange{.peers = peers,
                          .top_k = own.top_k,
                          .width = width,
                          .own_tokens = own.tokens,
                          .own_pairs = static_cast<int>(own.pairs()),
                          .own_ids = own.ids,
                          .own_rows = x,
                          .own_pieces = fp8 ? 0 : int64_t{rows} * width / 8,
                          .pairs_per_row = own.weight_on_input ? 1 : own.top_k,
                          .row_pieces = width / (fp8 ? 16 : 8),
                          .row_scales = row_scales,
                          .sources = plan.sort.sources,
                          .rows = static_cast<bf16*>(plan.mlp.down.y.data),
                          .scales = scratch.take<float>(size_t{1} * plan.sort.pairs * row_scales),
                          .y = own.y,
                          .y_pieces = int64_t{peers.gathered > 0 ? peers.gathered : own.tokens} * width / 8};

  plan.sort.pairs_per_source = 1;
  plan.mlp.up.x = {exchange.rows, fp8 ? 2 * width : width, exchange.scales};
  gpu::QuantizeOp& quantize = plan.mlp.quantize;
  quantize.x = x;
  quantize.rows = fp8 ? rows : 0;
  quantize.codes = peers.at<uint8_t>(peers.rank, peers.layout.rows);
  quantize.scales = peers.at<float>(peers.rank, peers.layout.scales);
  plan.combine = {own, peers.at<bf16>(peers.rank, peers.layout.results)};
  plan.combine.experts.up.experts = peers.experts;
  if (peers.gathered > 0) plan.combine.experts.y = peers.at<bf16>(peers.rank, peers.layout.sums);
  return exchange;
}

}  // namespace

Plan::Plan(Carver& scratch, const MoeOp& op, hopper::Form form)
    : route(op.route), experts(scratch, work_of(op), hopper::tiling_of(std::array{op.experts.up}, form)) {
  if (op.peers) exchange = connect(experts, scratch, op.experts, *op.peers);
  if (route) router = gpu::LinearPlan(scratch, router_product(*route, scratch)).gemm;
  if (op.shared) {
    shared.emplace(scratch, *op.shared, op.shared->tokens);
    if (shared->quantize.rows > 0) {
      shared->up.x = {experts.mlp.quantize.codes, op.experts.up.cols, experts.mlp.quantize.scales, nullptr,
                      0};
    }
  }

  constexpr int kTokens = gpu::Tiling::kMinTokens;
  const int pairs = experts.mlp.up.tokens;
  const int token_tiles =
      (experts.sort.pairs == 0 ? pairs : min(pairs, pairs / kTokens + op.experts.up.experts)) +
      ceil_div(op.experts.tokens, kTokens);
  const int widest = max(op.experts.up.rows, op.shared ? op.shared->up.rows : 0);
  layout = {kPhases + token_tiles, int64_t{token_tiles} * ceil_div(widest, kScaleBlock)};
  counters = scratch.take<int>(layout.size());
}

}  // namespace expertly::mega
