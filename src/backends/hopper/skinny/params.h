// The skinny GEMM, for a few tokens: they stay in shared memory while the weights stream past.
//
// A launch is short, so its time is mostly latency. It has one thread block on each SM, and half of the SM's
// shared memory, so the next launch fetches weights beside it. What lies between two GEMMs (the choice of
// experts, the sort, the rounding to FP8) every block repeats for its own tokens, which is quicker than
// waiting for another kernel. No block waits for another, so a launch finishes on any number of SMs.
//
// There is no split-K: sums are added in the order of the tiled GEMM, so a token's bits are the same in both.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/chain.h"
#include "backends/hopper/head_start.h"

namespace expertly::hopper::skinny {

constexpr int kGroups = 3;  // consumer warpgroups
constexpr int kConsumers = 128 * kGroups;
constexpr int kProducerWarp = kConsumers / 32;
constexpr int kThreads = kConsumers + 32;
constexpr int kStripRows = 16;  // a warp's rows of a tile
constexpr int kMaxStages = 32;
constexpr int kMaxBandTokens = 16;

// A stage of the ring holds stage_blocks() of one tile's strips.
EX_HD constexpr int strip_bytes(Format format) {
  return stage_blocks(format) * (is_four_bit(format) ? 2 * Atom::bytes(format) : kStripRows * kBlockBytes);
}

// One GEMM of a launch, with thread blocks of its own. x is BF16 unless it has scales. A warp's instructions
// run one after another, so the host works out all that it can.
struct Problem {
  CUtensorMap map;
  gpu::Gemm gemm;
  bool routed = false;    // its tokens are the pairs of Params::route
  int pairs_per_row = 1;  // of x
  bool has_affines = false;

  // The thread blocks' shares
  int first_block = 0, blocks = 0;
  int row_blocks = 0;        // dense: so many blocks share the rows for the same tokens
  int block_tiles = 0;       // dense: the row tiles of each of those
  bool rereads = false;      // dense: other blocks read the same weights, for other tokens
  uint32_t block_share = 0;  // routed: 2^31 / blocks, rounded up

  // The tokens
  int band_tokens = 0;      // at most
  int columns = 0;          // so many fit in shared memory. It is odd, which spreads them over the banks
  int pieces = 0;           // of 16 bytes, in each
  int team = 0, teams = 0;  // a team of threads stages a token

  // The tiles, and the ring
  int row_tiles = 0, tile_strips = 0, tile_outputs = 0;
  int k_tiles = 0, padded_cols = 0;
  int stages = 0, stage_bytes = 0;
  int box_step = 0;       // from one TMA box to the next, along the map's column axis
  int second_box = 0;     // its offset in a stage, or 0 if one box fills that
  int early_k_tiles = 0;  // so many are in flight at once, until the tokens have come
  bool overlaps = false;  // the ring is deep enough for a warpgroup to hold two stages

  // Offsets in shared memory
  int inputs = 0, input_scales = 0, weight_scales = 0, bands = 0, rows = 0, ids = 0, counts = 0;
};

// A column's rows of x and of y.
struct alignas(4) Rows {
  uint16_t x, y;
};

// A run of row tiles of one expert, with some of its tokens. A thread block's work is a list of bands. Their
// tokens are numbered through the list, and called columns, as they are those of wgmma's B operand.
struct alignas(16) Band {
  int expert, first_row_tile, tiles;
  int16_t first_column, tokens;
};

// The end of shared memory. The ring is at the start.
struct alignas(16) Header {
  // Each warpgroup has its own `full` barriers, as it could mistake a phase that it has not waited for.
  uint64_t full[kGroups][kMaxStages], empty[kMaxStages];
  int warp_bands[kThreads / 32];
  int listed;  // the number of bands, times 2^16, plus that of columns
  Progress progress;
};
constexpr int kHeaderAt = kFollowingBytes - static_cast<int>(sizeof(Header));

// One launch.
struct Params {
  enum class Kind : uint8_t { dense, up, down };

  Kind kind = Kind::dense;
  bool leads = true;  // see kLeadingBytes
  int blocks = 0;
  Problem problems[2];            // the second, if it has tokens: the shared expert, or a dense neighbour
  RouteOp route{};                // up and down
  const float* logits = nullptr;  // the router's raw output; with none, the ids are given
  Turn turn;
  HeadStart head_start;  // only in `up`, with the logits
};

void launch(const Params& planned, Stream stream);

}  // namespace expertly::hopper::skinny
