// The GEMVs of a single token, whose time is mostly latency. Each consumer warp of the GPU takes one strip of
// 16 weight rows, which a producer starts to fetch before the token exists. What lies between two GEMVs
// (norm, choice of experts, rounding to FP8) every thread block repeats for itself, which is quicker than
// waiting for one.
//
// A MoE layer is three launches: the router, `up` and `down`. There is no split-K: sums are added in the
// order of the tiled GEMM, so a token has the same bits alone as in a batch.
//
// A thread block takes all the top-k choices of its outputs, and `down` sums them in shared memory.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper::gemv {

constexpr int kGroups = 3;               // consumer warpgroups
constexpr int kThreads = 128 * kGroups;  // consumers; each warpgroup also has a producer warp
constexpr int kMaxChoices = 8;           // of a thread block: each takes one of the instruction's 8 columns
constexpr int kMaxStages = 32;
constexpr int kMaxNormWidth = 8 * kThreads;
constexpr int kMaxExperts = kThreads;  // that a block chooses among

// A stage holds stage_blocks() of each half of each strip: 8 rows, or 8 of gate or of up.
EX_HD constexpr int half_bytes(Format format) {
  return stage_blocks(format) * (is_four_bit(format) ? Atom::bytes(format) : 8 * kBlockBytes);
}
EX_HD constexpr int half_pitch(Format format) { return round_up(half_bytes(format), 128); }

// One GEMV of a launch. Its `tokens` are the top-k choices, or 1, and x is BF16 whatever the format. A warp's
// instructions run one after another, so the host works out all that it can.
struct Problem {
  CUtensorMap map;
  gpu::Gemm gemm;
  int strips = 0;   // for each thread block; the choice changes fastest
  int choices = 0;  // for each thread block
  int strip_outputs = 0;
  int first_block = 0, first_warp = 0;
  int input_rows = 0, padded_cols = 0;
  int input_pitch = 0;  // the rows that there is room for
  int k_tiles = 0, stages = 0, stage_bytes = 0;
  int early_stages = 0;                            // so many are in flight at once, until the token has come
  bool overlaps = false;                           // the ring is deep enough for a warp to hold two stages
  int blocks = 0, half_bytes = 0, half_pitch = 0;  // of a stage
  int ring = 0, inputs = 0, input_scales = 0, weight_scales = 0;  // offsets in shared memory
};

// The start of shared memory.
struct Header {
  uint64_t full[kGroups][kMaxStages], empty[kGroups][kMaxStages];
  uint64_t chosen;
  float outputs[4 * kGroups][16];
  float squares[32];
  float weights[kMaxChoices];
  float shared_gate;
  int ids[kMaxChoices];
  alignas(16) uint32_t best_keys[32];  // of each lane's experts
  int shortlisted;
  bool staged;
};

// One launch.
struct Params {
  enum class Kind : uint8_t { dense, up, down };

  Kind kind = Kind::dense;
  bool leads = true;  // false for the router and `down`: see kLeadingBytes
  int blocks = 0;
  Problem problems[2];            // the second, if it has strips: the shared expert, or a dense neighbour
  NormOp norm{};                  // dense: if it has a weight, it makes x
  RouteOp route{};                // up and down: how they choose
  const float* logits = nullptr;  // the router's raw output; with none, ids and weights are given
  ExpertsOp experts{};
  int work = 0;  // the offset of the norm's or the routing's shared memory

  // Whether each thread block has only one of the problems.
  bool apart() const { return problems[1].first_block > 0; }
};

// Divides the strips among the SMs, and shared memory among the strips. False if they do not fit.
bool lay_out(Params& params);

void launch(const Params& planned, Stream stream);

}  // namespace expertly::hopper::gemv
