// What surrounds the experts' two GEMMs: quantise, sort, combine.
#pragma once

#include "backends/cuda/schedule.h"
#include "ops/ops.h"

namespace expertly::gpu {

// A pair is a token and one of its top-k choices. Sorted by expert, the pairs are the rows of the grouped
// GEMMs.
struct SortOp {
  const int* ids;
  int pairs, experts;
  int pairs_per_source;  // sources[row] = pair / pairs_per_source
  int tile_tokens;
  int* sources;
  int* rows;          // the sorted row of each pair whose id is in range
  RoutedRows routed;  // `claimed` is two counters here: one for each GEMM
};

// Copies of the tokens in the sort's order, which a grouped GEMM can fetch by TMA instead of gathering them.
struct SpreadOp {
  const void* from;
  void* to;
  int pieces;  // of 16 bytes, in a row
  const float* scales_from;
  float* scales_to;
  int scales;  // in a row; BF16 has none
};

// BF16 rows to E4M3, with a scale for each 128 columns.
struct QuantizeOp {
  const bf16* x;
  int64_t x_stride;
  const int* x_rows;
  int rows, cols;
  uint8_t* codes;
  float* scales;
  bool shuffled;  // each 32 columns go in the order in which MXFP4 atoms expand

  EX_HD int64_t groups() const { return int64_t{rows} * ceil_div(cols, kScaleBlock); }
};

// The weighted sum of each token's rows of `outputs`. With no `rows`, each pair is its own row.
struct CombineOp {
  static constexpr int kPieceColumns = 256;  // one warp sums so many

  ExpertsOp experts;
  const bf16* outputs;
  const int* rows;

  EX_HD int pieces() const { return experts.tokens * ceil_div(experts.down.rows, kPieceColumns); }
};

// The end of a MoE layer, by a thread block for each token: the sum, and what may be fused around it.
struct FinishOp {
  static constexpr int kBlockColumns = 4096;

  CombineOp combine;
  NormOp norm{};                // if it has a weight: the norm of the sum, of at most kBlockColumns
  QuantizeOp rounded{};         // if it has rows: of the norm's result
  bool routed_earlier = false;  // the routing was complete before this launch began
  RouteOp route{};
  const float* logits = nullptr;  // if given, it repeats a plain top-k while the experts still run
};

// Sorting and quantising are independent, so they share a launch.
void sort_by_expert(const SortOp& op, const QuantizeOp& meanwhile, Stream stream);
void spread_rows(const SortOp& sort, const SpreadOp& op, Stream stream);
void quantize_rows(const QuantizeOp& op, Stream stream);
void finish_experts(const FinishOp& op, Stream stream);

}  // namespace expertly::gpu
