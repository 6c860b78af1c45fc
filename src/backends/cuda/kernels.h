// The kernels that need nothing newer than sm_80. Every GPU backend uses them.
#pragma once

#include "backends/cuda/schedule.h"
#include "ops/backend.h"

namespace expertly::gpu {

// A pair is a token and one of its slots. Sorted by expert, the pairs are the rows of the grouped products.
struct SortOp {
  const int* ids;
  int pairs, experts;
  int pairs_per_source;  // sources[row] = pair / pairs_per_source
  int tile_tokens;
  int* sources;
  int* rows;  // of each pair whose id is in range
  RoutedRows routed;
};

// BF16 rows to E4M3, with a scale for each 128 columns.
struct QuantizeOp {
  const bf16* x;
  int64_t x_stride;
  const int* x_rows;
  int rows, cols;
  uint8_t* codes;
  float* scales;
};

constexpr int kMaxNormWidth = 16384;

// The two are independent, so they share a launch.
void sort_by_expert(const SortOp& op, const QuantizeOp& meanwhile, Stream stream);
void quantize_rows(const QuantizeOp& op, Stream stream);
// With no `rows`, each pair is its own row.
void combine_experts(const ExpertsOp& op, const bf16* outputs, const int* rows, Stream stream);
void choose_experts(const RouteOp& op, const float* products, Stream stream);
void normalize(const NormOp& op, Stream stream);
void rotate(const RopeOp& op, Stream stream);
void sample(const SampleOp& op, Stream stream);
void run_job(const Job& job, Stream stream);

size_t attention_scratch_bytes(const AttentionOp& op);
void attend(const AttentionOp& op, Context context);

}  // namespace expertly::gpu
