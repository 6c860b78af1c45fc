// The experts of a single token, as two launches: `up` and `down`. A consumer warp takes at most one strip
// of 16 weight rows. Every thread block repeats the choice of experts and the rounding to FP8, which is
// quicker than waiting for another kernel. A block of `down` has all the choices of its outputs, and sums
// them in shared memory.
//
// There is no split-K: sums are added in the order of the tiled GEMM, so a token has the same bits alone as
// in a batch.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/chain.h"
#include "backends/hopper/head_start.h"

namespace expertly::hopper::gemv {

constexpr int kGroups = 3;  // consumer warpgroups
constexpr int kWarps = 4 * kGroups;
constexpr int kConsumers = 32 * kWarps;
constexpr int kThreads = kConsumers + 32 * kGroups;  // each warpgroup has a producer warp
constexpr int kMaxChoices = 8;                       // each takes one of the instruction's 8 columns
constexpr int kMaxStages = 16;

// A stage holds stage_blocks() of each half of each strip.
EX_HD constexpr int half_bytes(Format format) { return stage_blocks(format) * half_block_bytes(format); }
EX_HD constexpr int half_pitch(Format format) { return round_up(half_bytes(format), 128); }

// One GEMV of a launch. Its `tokens` are the top-k choices, or 1, and x is BF16 whatever the format. Its work
// is a list of runs: 8 outputs of one choice, which changes fastest. A strip is two runs, or one's gate and
// up rows.
struct Problem {
  CUtensorMap map{};
  gpu::Gemm gemm{};
  Divisor choices;
  int runs = 0;                   // of each thread block
  int first_warp = 0, warps = 0;  // that have them
  int group_threads = 0;          // of the warpgroups that are its own, and stage its tokens
  int input_rows = 0;             // one for each choice, or one for all
  TokenLayout tokens;
  int k_tiles = 0, stages = 0, stage_bytes = 0;
  int early_stages = 0;  // so many are in flight at once, until the token has come
  int column_blocks = 0, half_bytes = 0, half_pitch = 0;  // of a stage
  int ring = 0, weight_scales = 0;                        // offsets in shared memory
  bool prefetches_rest = false;                           // what the ring cannot hold waits in L2
  bool spares_scheduler = false;                          // the last warp of each warpgroup has no strip

  // Negative if the warp has none.
  EX_HD int strip_of(int warp) const {
    if (!spares_scheduler) return warp - first_warp;
    return warp % 4 == 3 ? -1 : warp - warp / 4;
  }
};

// The start of shared memory.
struct alignas(16) Header {
  uint64_t full[kGroups * kMaxStages], empty[kGroups * kMaxStages];
  float weights[kMaxChoices];  // 0 for a choice that does not count
  int ids[kMaxChoices];
  uint64_t chosen;
  float shared_gate;
  Progress progress;
};

// One launch.
struct Params {
  enum class Kind : uint8_t { up, down };

  Kind kind = Kind::up;
  int blocks = 0;
  bool takes_turns = false;  // else `down` fetches its weights as soon as it can
  Turn turn;
  Problem problems[2];  // the second, if it has runs, is the shared expert's
  RouteOp route{};
  HeadStart shared_down;          // only in `up`
  const float* logits = nullptr;  // the router's raw output; with none, ids and weights are given
  ExpertsOp experts{};
  int block_outputs = 0;         // down: of each thread block
  int outputs = 0, scratch = 0;  // down: offsets in shared memory, of the choices' outputs and of the logits
};

void launch(const Params& planned, Stream stream);

}  // namespace expertly::hopper::gemv
