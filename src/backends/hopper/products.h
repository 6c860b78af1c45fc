// What the planners for a few tokens ask about their products.
#pragma once

#include "backends/cuda/plans.h"

namespace expertly::hopper {

constexpr int kFewTokens = 64;

gpu::Gemm gemm_of(const LinearOp& op);

// Whether each is one matrix times a few tokens in their order, with the usual sums, and neither touches what
// the other writes. `second` may be null.
bool can_share_a_launch(const LinearOp& first, const LinearOp* second);

// Two products that widen a low-rank projection are all latency, so they start beside the launch that makes
// it. They leave half of the SMs to the launch after them.
bool widen_low_rank(const LinearOp& first, const LinearOp* second);

// Whether map_half_strips() suits them: TMA fetches whole blocks, and pads only four-bit ones.
bool fetches_by_halves(const Weights& weights);

// Whether choose.cuh knows the rule.
bool can_choose(const RouteOp& op);

// Whether norm.cuh suits it.
bool can_repeat(const NormOp& norm);

// Whether the norm's results are the product's x, and the product writes nothing that the norm reads.
bool makes_inputs(const NormOp& norm, const gpu::Gemm& gemm);

}  // namespace expertly::hopper
