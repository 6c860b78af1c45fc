// Dense products of a few tokens, whose time is mostly latency. Each SM has a run of strips of 16 weight
// rows, which it fetches before the tokens exist. Every thread block repeats the norm and the rounding to
// FP8, which is quicker than waiting for another kernel.
//
// Sums are added in the order of the tiled GEMM, so a token has the same bits alone as in a batch.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/chain.h"

namespace expertly::hopper::dense {

constexpr int kGroups = 3;  // consumer warpgroups
constexpr int kWarps = 4 * kGroups;
constexpr int kConsumers = 32 * kWarps;
constexpr int kThreads = kConsumers + 32;
constexpr int kMaxTokens = 8;      // of a thread block: the instruction's columns
constexpr int kMaxNormTokens = 4;  // likewise
static_assert(kWarps == kNormWarps);

// A stage holds one K tile of some strips. A strip is two halves: 8 rows each, or 8 of gate and 8 of up.
constexpr int kTileBlocks = 4;
EX_HD constexpr int tile_cols(Format format) { return kTileBlocks * block_cols(format); }
EX_HD constexpr int half_bytes(Format format) { return kTileBlocks * half_block_bytes(format); }
EX_HD constexpr int half_pitch(Format format) { return round_up(half_bytes(format), 128); }

// Stages take barriers in turn, apart from their place in the ring. With so many more barriers than places, a
// warpgroup that skips the others' stages cannot mistake a phase.
constexpr int kBarriers = 32;
constexpr int kMaxStages = kBarriers - kGroups;

// A thread block's strips, and its ring.
struct Share {
  int strips = 0;
  int round_strips = 0;  // whose sums are made together
  int stage_strips = 0, stage_bytes = 0;
  Divisor stages;
  int early_stages = 0;      // so many are in flight at once, until the tokens have come
  bool is_resident = false;  // the ring holds all of them
};

// One product of a launch, with thread blocks of its own. x is BF16 unless it has scales.
struct Problem {
  CUtensorMap map{};
  gpu::Gemm gemm{};
  int first_block = 0, blocks = 0;
  Divisor row_blocks;    // so many blocks divide the strips, for the same tokens
  int block_tokens = 0;  // at most
  int long_shares = 0;   // the first blocks have one strip more than the others
  Share shares[2];       // theirs, and the others'
  Divisor k_tiles;
  Divisor head_strips;   // a stack of heads counts as one tall matrix, and a block has strips of one head
  Format ring_format{};  // four-bit weights may lie there in BF16: see expander.cuh
  int line_bytes = 0, last_line = 0;     // of those
  int half_bytes = 0, half_pitch = 0;    // of a strip in a stage
  int strip_lines = 0, second_half = 0;  // on the map: from one strip to the next, and to its second half
  TokenLayout tokens;
  int partials_pitch = 0;               // FP8: from one warp's sums to the next one's
  int weight_scales = 0, partials = 0;  // offsets in shared memory

  EX_HD bool expands() const { return ring_format != gemm.weights.format; }
};

// The end of shared memory. The ring is at the start.
struct alignas(16) Header {
  uint64_t full[kBarriers], empty[kBarriers];
  float squares[kMaxNormTokens][kWarps];
  Progress progress;
};
constexpr int kHeaderAt = kFollowingBytes - static_cast<int>(sizeof(Header));

// One launch.
struct Params {
  bool leads = true;  // see kLeadingBytes
  int blocks = 0;
  Turn turn;            // only if it leads: the others are small
  NormOp norm{};        // if it has a weight, it makes x
  Problem problems[2];  // the second, if it has tokens, is a neighbour
};

// A launch keeps the variant of the kernel that the last one had, if that serves: its code is in the cache.
struct LastVariant {
  size_t index = 0;
};

void launch(const Params& planned, LastVariant& last, Stream stream);

}  // namespace expertly::hopper::dense
