// What the kernels that score an indexer's keys share. A warp takes a tile of keys at a time, as an mma's A
// operand, and the heads are its columns. Every kernel adds in the same order, so all give the same bits.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/select.h"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/evict.cuh"
#include "backends/ptx/memory.cuh"
#include "ops/sparse_parts.h"

namespace expertly::gpu::scores {

constexpr int kTileKeys = SelectRound::kTileKeys;

// A lane's place in an mma fragment.
__device__ __forceinline__ int fragment_row() { return WarpTeam::rank() / 4; }
__device__ __forceinline__ int quarter() { return WarpTeam::rank() % 4; }

// A lane's quarter of a key or a query. Any order of a product's columns will do if both sides use it, so a
// lane takes runs of 16 bytes. Each run serves two mma steps.
template <int kWidth>
struct Fragment {
  uint4 runs[kWidth / 32];

  __device__ void load(const bf16* row, int width) {
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      const int col = 32 * i + 8 * quarter();
      runs[i] = col < width ? *reinterpret_cast<const uint4*>(row + col) : uint4{};
    }
  }

  // Of the 8 heads from this one. A head past the last stands for the last.
  __device__ void load_query(const SelectOp& op, int64_t token, int head) {
    const int own = ::min(head + fragment_row(), op.heads - 1);
    load(op.queries + token * op.query_stride + own * op.keys.width, op.keys.width);
  }
};

// A lane's two keys of a tile, 8 apart.
template <int kWidth>
struct KeyPair {
  Fragment<kWidth> keys[2];

  __device__ void operand(uint32_t (&words)[4], int step) const {
    const uint4 upper = keys[0].runs[step / 2], lower = keys[1].runs[step / 2];
    words[0] = step % 2 == 0 ? upper.x : upper.z;
    words[1] = step % 2 == 0 ? lower.x : lower.z;
    words[2] = step % 2 == 0 ? upper.y : upper.w;
    words[3] = step % 2 == 0 ? lower.y : lower.w;
  }
};

// The weights of a token's heads, which a warp loads together. Heads past the last weigh nothing.
class HeadWeights {
 public:
  __device__ HeadWeights(const SelectOp& op, int64_t token) : heads_(op.heads) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = ::min(32 * i + WarpTeam::rank(), heads_ - 1);
      own_[i] = op.weights ? op.weights[token * op.weight_stride + head] : bf16(1.0F);
    }
  }

  // A lane's two of the 8 heads from this one.
  __device__ float2 pair(int head) const {
    const auto of = [&](int own) {
      const float weight = __shfl_sync(kAllLanes, static_cast<float>(own_[head / 32]), own % 32);
      return own < heads_ ? weight : 0;
    };
    return {of(head + 2 * quarter()), of(head + 2 * quarter() + 1)};
  }

 private:
  int heads_;
  bf16 own_[2];
};

// A lane's part of the scores of a KeyPair.
struct Totals {
  float upper = 0, lower = 0;

  // Takes the lane's four of the products with 8 heads.
  __device__ void add(const float* products, float2 weights) {
    upper = fmaf(weights.y, fmaxf(products[1], 0), fmaf(weights.x, fmaxf(products[0], 0), upper));
    lower = fmaf(weights.y, fmaxf(products[3], 0), fmaf(weights.x, fmaxf(products[2], 0), lower));
  }

  // Stores the tile's scores, and returns one in each lane. Even lanes add up the upper key's heads, and odd
  // ones the lower's.
  __device__ uint32_t store(uint32_t* tile) const {
    const bool odd = quarter() % 2 != 0;
    float total = (odd ? lower : upper) + __shfl_xor_sync(kAllLanes, odd ? upper : lower, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (quarter() < 2) tile[fragment_row() + 8 * quarter()] = score_key(total);
    return score_key(total);
  }
};

// A warp's tiles of one sequence's keys. A key past the end stands for the last.
struct Tiles {
  const BlockCache& keys;
  const int* table;
  int first, step, end;

  __device__ int position_of(int key) const { return keys.last_position(::min(key, end - 1)); }
  __device__ const int& page_of(int key) const {
    return table[static_cast<uint32_t>(position_of(key)) / kPageTokens];
  }
  __device__ int row_of(int page, int key) const { return keys.row_in(page, position_of(key)); }
};

// How many thread blocks deal a decoding sequence's keys among them, which is the grid's y. The fewest fill
// the GPU once, and a long sequence gets more, since the lengths are not known when a graph is made.
struct DecodeSplits {
  int fewest, most;

  // `resident` blocks fit on an SM, and each has this many warps.
  DecodeSplits(const SelectRound& round, int groups, int resident, int warps) {
    const Batch& batch = round.op.keys.batch;
    const int useful = static_cast<int>(ceil_div(round.keys, warps * kTileKeys));
    const int places = resident * multiprocessor_count();
    // Thread blocks that find no work still take a microsecond, so there are at most four waves, unless one
    // sequence may have most of the keys.
    const int of_long = batch.skewed             ? max(4 * places / groups, 64 / warps)
                        : batch.has_long_context ? min(4 * places / groups, 64 / warps)
                                                 : 0;
    fewest = min(max(places / groups, 1), useful);
    most = min(max(of_long, fewest), useful);
  }

  // Sets `first` and `step` for this warp, from `end`. A warp with no tiles starts at or past the end.
  template <int kWarps>
  __device__ void deal(Tiles& tiles) const {
    constexpr int kLeastTiles = 32;  // that repay loading the queries
    const int splits = ::min(::max(tiles.end / (kWarps * kLeastTiles * kTileKeys), fewest), most);
    const int split = static_cast<int>(blockIdx.y), warp = uniform(BlockTeam::rank() / 32);
    tiles.first = split < splits ? (split * kWarps + warp) * kTileKeys : tiles.end + warp * kTileKeys;
    tiles.step = splits * kWarps * kTileKeys;
  }
};

// Decoding reads each key once, and registers cannot hold as many as must be in flight to keep the memory
// busy. So each warp has a ring of tiles in shared memory. A load would wait behind all of those, so the
// pages come through the ring too.
template <int kWidth>
class StreamedKeys {
  static constexpr int kStages = 2;  // more were slower on an H200
  static constexpr int kRuns = kWidth / 8;

  struct Stage {
    uint4 runs[kTileKeys][kRuns];
    int pages[32];  // for each lane, of its key in the stage's next tile

    // Two rows are read together, so odd ones are swizzled onto the other banks.
    __device__ uint4& at(int row, int run) { return runs[row][run ^ (row % 2 * 4)]; }
  };

 public:
  using Ring = Stage[kStages];

  // It may run before the grid dependency wait. It brings the first tiles to L2, and on into the ring if this
  // step cannot have written them. Without prompts, a step writes only a sequence's last keys, for its
  // drafts.
  __device__ StreamedKeys(const Tiles& tiles, Ring& ring)
      : tiles_(tiles),
        ring_(ring),
        starts_early_(tiles.keys.batch.decoding == tiles.keys.batch.tokens &&
                      tiles.first + (kStages - 1) * tiles.step + kTileKeys <= tiles.end - kPageTokens) {
#pragma unroll
    for (int i = 0; i < kStages; ++i)
      first_pages_[i] = tiles.page_of(tiles.first + i * tiles.step + own_key());
    const int first = tiles.first + WarpTeam::rank() * tiles.step;
    if (WarpTeam::rank() <= kStages && first < tiles.end) {
      const BlockCache& keys = tiles.keys;
      const int together = ::min(kTileKeys, entries_in_page(keys.block()));
      ptx::bulk_prefetch_streaming(keys.entry(tiles.row_of(tiles.page_of(first), first)),
                                   together * keys.width * sizeof(bf16));
    }
    if (starts_early_) fill_ring();
  }

  __device__ void start() {
    if (!starts_early_) fill_ring();
  }

  // The next tile, which starts at this key.
  __device__ KeyPair<kWidth> take(int first) {
    ptx::cp_async_wait<kStages - 1>();
    __syncwarp();
    Stage& stage = ring_[stage_];
    const int page = stage.pages[WarpTeam::rank()];
    KeyPair<kWidth> pair;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i)
        pair.keys[half].runs[i] = stage.at(fragment_row() + 8 * half, 4 * i + quarter());
    }
    __syncwarp();
    fetch(stage, page, first + kStages * tiles_.step);
    stage_ = (stage_ + 1) % kStages;
    return pair;
  }

 private:
  // Each lane looks up one key of a tile.
  __device__ static int own_key() { return WarpTeam::rank() % kTileKeys; }

  __device__ void fill_ring() const {
#pragma unroll
    for (int i = 0; i < kStages; ++i) fetch(ring_[i], first_pages_[i], tiles_.first + i * tiles_.step);
  }

  __device__ void fetch(Stage& stage, int page, int first) const {
    if (first < tiles_.end) {
      const int own = tiles_.row_of(page, first + own_key()), run = WarpTeam::rank() % kRuns;
      const bool present = 8 * run < tiles_.keys.width;
#pragma unroll
      for (int i = 0; i < kTileKeys; i += 32 / kRuns) {
        const int key = i + WarpTeam::rank() / kRuns;
        const bf16* entry = tiles_.keys.entry(__shfl_sync(kAllLanes, own, key));
        ptx::cp_async16_streaming(ptx::shared_address(&stage.at(key, run)), entry + (present ? 8 * run : 0),
                                  present);
      }
      ptx::cp_async4(ptx::shared_address(&stage.pages[WarpTeam::rank()]),
                     &tiles_.page_of(first + kStages * tiles_.step + own_key()), true);
    }
    ptx::cp_async_commit();
  }

  Tiles tiles_;
  Ring& ring_;
  bool starts_early_;
  int first_pages_[kStages];
  uint32_t stage_ = 0;
};

}  // namespace expertly::gpu::scores
