// Products of a single token, whose time is mostly latency. Each warp of the GPU takes one strip of 16 weight
// rows, and starts to fetch it before the token exists. What lies between two products (norm, choice of
// experts, rounding to FP8) every thread block repeats for itself, which is quicker than waiting for one.
// Sums are added in the order of the tile forms, so the bits are theirs.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper::gemv {

constexpr int kGroups = 3;
constexpr int kThreads = 128 * kGroups;  // and a warp for each group, that feeds it
constexpr int kMaxSlots = 8;             // the columns of one instruction
constexpr int kMaxStages = 32;
constexpr int kMaxNormWidth = 8 * kThreads;
constexpr int kMaxExperts = kThreads;  // among which `up` can choose
// An SM has room for a leading block and a following one, but not for two leading ones: they would share its
// time while another SM had none. A following pass starts when each SM holds a block of the pass before.
constexpr int kLeadingBytes = (113 << 10) + 128;
constexpr int kFollowingBytes = (113 << 10) - 128;

// A stage holds so many blocks of columns for each half of each strip: 8 rows, or 8 of gate or of up.
EX_HD constexpr int stage_blocks(Format format) { return is_four_bit(format) ? 4 : 2; }
EX_HD constexpr int stage_cols(Format format) { return stage_blocks(format) * block_cols(format); }
EX_HD constexpr int half_bytes(Format format) {
  return stage_blocks(format) * (is_four_bit(format) ? Atom::bytes(format) : 8 * kBlockBytes);
}
EX_HD constexpr int half_pitch(Format format) { return round_up(half_bytes(format), 128); }

// One product of a pass. Its `tokens` are the router's slots, or 1, and x is BF16 whatever the format.
// A warp's instructions run one after another, so the host works out all that it can.
struct Part {
  CUtensorMap map;
  gpu::Gemm gemm;
  int strips = 0;  // for each thread block; the slot changes fastest
  int strip_outputs = 0;
  int first_warp = 0;
  int input_rows = 0, padded_cols = 0;
  int input_pitch = 0;  // the rows that there is room for
  int steps = 0, stages = 0, stage_bytes = 0;
  int early_stages = 0;                            // on their way at once, until the token has come
  bool overlaps = false;                           // the ring is deep enough for a warp to hold two stages
  int blocks = 0, half_bytes = 0, half_pitch = 0;  // of a stage
  int ring = 0, inputs = 0, input_scales = 0, weight_scales = 0;  // places in shared memory
};

// The start of shared memory.
struct Header {
  uint64_t full[kGroups][kMaxStages], empty[kGroups][kMaxStages];
  uint64_t chosen;
  float outputs[4 * kGroups][16];
  float squares[32];
  float weights[kMaxSlots + 1];  // and the shared expert's gate
  int ids[kMaxSlots];
  bool staged;
};

// One launch.
struct Pass {
  enum class Kind : uint8_t { dense, up, down };

  Kind kind = Kind::dense;
  bool leads = true;              // all but the router and `down`
  Part parts[2];                  // the second, if it has strips, is the shared expert's
  NormOp norm{};                  // dense: if it has a weight, it makes x
  RouteOp route{};                // up and down: how they choose
  const float* logits = nullptr;  // the router's products; with none, ids and weights are given
  ExpertsOp experts{};
  int work = 0;  // shared memory for the norm or the router
};

// Divides the strips among the SMs, and shared memory among the strips. False if they do not fit.
bool lay_out(Pass& pass);

void launch(const Pass& planned, Stream stream);

}  // namespace expertly::hopper::gemv
