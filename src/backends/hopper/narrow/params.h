// The narrow GEMM, for tiles of up to 64 tokens. Reading or expanding its weights bounds it, or else latency.
//
// A thread block has an SM to itself. Its tile is a unit of 64 weight rows for each consumer warpgroup, and
// they share the tile's tokens. That keeps the tokens a small part of what L2 delivers, even beside four-bit
// weights. One kernel runs a dense product, and another both products of a layer's experts.
//
// Sums are added in the order of the tiled GEMM, so a token's bits are the same in both.
#pragma once

#include <cuda.h>

#include "backends/cuda/plans.h"
#include "backends/hopper/head_start.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper::narrow {

constexpr int kUnitRows = 64;
constexpr int kMaxTokens = 64;  // of a tile
constexpr int kMaxStages = 32;
constexpr int kMaxPairs = 8192;
constexpr int kScannedPairs = 1024;  // at once; the list of ids is padded to a multiple
constexpr int kHeadStartPairs = 16;  // a few large pieces are quicker to ask for than many small ones
constexpr int kScalesBytes = 1024;   // of a stage with FP8 tokens

// Shared memory begins with the ring's barriers.
constexpr int kWokenAt = 2 * kMaxStages * sizeof(uint64_t);
constexpr int kTasksAt = kWokenAt + 16;
constexpr int kRingAt = 2048;

// Consumer warpgroups. Expanding four-bit weights to BF16 takes many warps, and FP8's sums many registers.
constexpr bool expands(Format format) { return is_four_bit(format) && !takes_fp8_tokens(format); }
constexpr int max_groups(Format format) { return expands(format) ? 4 : 2; }
constexpr int kTransposedGroups = 3;  // with fewer scales to hold, their registers allow one more

// A stage has two blocks of columns, or four if it is deep. Deep stages spend less on waiting and signalling.
constexpr int stage_blocks(bool deep) { return deep ? 4 : 2; }
constexpr int max_tokens(bool deep) { return deep ? kMaxTokens / 2 : kMaxTokens; }

// Of one block of columns.
constexpr int unit_bytes(Format format) {
  return is_four_bit(format)
             ? kUnitRows / Atom::kRows * block_cols(format) / Atom::kCols * Atom::bytes(format)
             : kUnitRows * kBlockBytes;
}

// The ring is sized at launch, to fit the tiles.
struct RingShape {
  int units = 0, tokens = 0;  // of a tile, at most
  bool deep = false, transposed = false;
  int stages = 0, stage_bytes = 0;
  int weights_at = 0, scales_at = 0;  // in a stage, after the tokens
  int pause = 0;                      // cycles between stages, while the kernels before still run

  EX_HD int end() const { return kRingAt + stages * stage_bytes; }
};

// What a variant of a kernel can store. The code for all others would push the rest of a layer's kernels out
// of the instruction cache.
enum class Outputs : uint8_t {
  plain,   // BF16 in runs, with no activation
  swiglu,  // the same, or with SwiGLU
  floats,  // float32, with no activation
  any,
};

struct Problem {
  CUtensorMap map{};
  int units = 0, column_blocks = 0, k_tiles = 0;
  bool deep = false;
  bool stores_runs = false;  // y is BF16, and aligned for four outputs at once
  Outputs outputs = Outputs::plain;
  gpu::Gemm gemm{};
};

// Its grid's axes are tiles of rows, tiles of tokens, and matrices.
struct DenseParams {
  RingShape ring;
  int block_units = 0;  // at most
  Problem problem;
};

// The experts' GEMMs, in the order of their tasks.
enum Phase : uint8_t { kSharedUp, kUp, kSharedDown, kDown, kPhases };

// So many of an expert's tokens come before the tile.
struct alignas(4) TokenTile {
  uint16_t expert, skipped;
};

// Some units of one expert, by one tile of its tokens. With no tokens, it ends the work.
struct alignas(16) Task {
  int phase, expert;
  int skipped, tokens;  // of the expert's
  int first_unit, units;
  int token_tile;  // among all, the shared expert's first
  bool rereads;    // another task has the same weights
  uint16_t x_rows[kMaxTokens], y_rows[kMaxTokens];
};

struct TaskRing {
  static constexpr int kSlots = 4;

  Task tasks[kSlots];
  uint64_t barriers[kSlots][4];  // one for each step of layer.cu
  int token_tiles;               // routed ones
};
static_assert(kTasksAt + sizeof(TaskRing) <= kRingAt);

// A routed GEMM's tokens are the pairs, and so are the rows of its y.
struct LayerParams {
  RingShape ring;
  const int* ids = nullptr;
  int* counters = nullptr;  // at zero
  int pairs = 0, experts = 0;
  int pairs_per_row = 1;  // of x
  int shared_token_tiles = 0;
  int guessed_tasks = 0, guessed_experts = 0;  // the first ones; see queue.cuh
  int task_units[kPhases]{}, row_tiles[kPhases]{};
  int counts_at = 0, token_tiles_at = 0, ids_at = 0, end = 0;  // in shared memory
  gpu::QuantizeOp requantize[2]{};                             // after kSharedUp and kUp
  Problem problems[kPhases];
  HeadStart head_start;
};

// The counters: the queue, with a line to itself; a flag for each guessed task, which says that a block has
// it; and each token tile's finished tasks of the first GEMM.
constexpr int kMaxGuesses = 160;
constexpr int kFirstFlag = 32;
constexpr int kFirstSignal = kFirstFlag + kMaxGuesses;

template <Format kFormat>
void launch_dense(const DenseParams& params, int row_blocks, Stream stream);

template <Format kFormat>
void launch_layer(const LayerParams& params, int blocks, Stream stream);

}  // namespace expertly::hopper::narrow
