// The buffers and phases of one launch of the mega kernel.
#pragma once

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"
#include "backends/mega/counters.h"

namespace expertly::mega {

// What the kernel needs beside its GEMMs, to run across ranks.
struct Exchange {
  Peers peers;
  int top_k, width;

  int own_tokens, own_pairs;
  const int* own_ids;
  const void* own_rows;
  int64_t own_pieces;  // so many pieces of 16 bytes are copied into the mailbox

  // A token as it travels: BF16, or FP8 and its scales.
  int pairs_per_row, row_pieces, row_scales;

  // The pulled rows, sorted by expert. A row holds its token until the second GEMM puts the result there.
  const int* sources;  // each row's place among the mailbox's ids
  bf16* rows;
  float* scales;

  void* y;
  int64_t y_pieces;
};

// What one launch does. The router is BF16; the shared expert is BF16 or has the routed experts' format.
struct Plan {
  std::optional<RouteOp> route;
  gpu::Gemm router{};
  std::optional<gpu::MlpPlan> shared;
  gpu::ExpertsPlan experts;
  Exchange exchange{};     // has no peers on one rank
  CounterLayout layout{};  // enough for any form
  int* counters = nullptr;

  Plan(Carver& scratch, const MoeOp& op, hopper::Form form = hopper::Form::streaming);
};

// Launches `blocks` thread blocks, or by default as many as the GPU holds.
template <Format kFormat>
void launch_layer(const Plan& plan, std::optional<int> blocks, Stream stream);

}  // namespace expertly::mega
