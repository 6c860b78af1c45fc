// The arithmetic of attention on mma.sync. A row is one query head of one token.
//
// A warp keeps 16 rows in registers. Heads too wide for that are cut by columns among four warps, which add
// up their scores in shared memory. A row's arithmetic is the same whatever else the thread block holds.
#pragma once

#include "backends/cuda/attention_stage.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/rope.cuh"
#include "backends/cuda/softmax.cuh"
#include "backends/ptx/mma.cuh"

namespace expertly::gpu {

enum class AttentionForm : uint8_t {
  prefill,
  in_turn,    // decode, with one thread block for all of a tile's splits
  apart,      // decode, with a thread block for each split
  clustered,  // decode, with a warp for each split, in one cluster
};

// Narrower heads run in the next size up, padded with zeros.
template <int kKey, int kValue, bool kValueInKey, AttentionForm kForm, bool kFp8Cache, bool kCompact = false>
struct AttentionShape {
  template <AttentionForm kOther>
  using As = AttentionShape<kKey, kValue, kValueInKey, kOther, kFp8Cache>;
  // The same shape in the smaller shared memory of cards other than Hopper. It changes no arithmetic.
  using Compact = AttentionShape<kKey, kValue, kValueInKey, kForm, kFp8Cache, true>;

  static constexpr bool kFp8 = kFp8Cache;
  static constexpr bool kPrefill = kForm == AttentionForm::prefill;
  static constexpr bool kClustered = kForm == AttentionForm::clustered;
  static constexpr bool kApart = kClustered || kForm == AttentionForm::apart;
  static constexpr bool kWide = kValue > 128;
  static constexpr int kKeyWidth = kKey;
  static constexpr int kValueWidth = kValue;
  static constexpr int kValueColumn = kValueInKey ? 0 : kKey;
  static constexpr int kEntryWidth = kValueColumn + kKey;
  // Longer tiles share out the softmax's cost, but only a clustered warp has the registers for them at 128.
  static constexpr int kKvTileKeys = kKey == 128 && !(kFp8 && kClustered) ? 16 : 32;
  static constexpr int kInvariantSplits = kWide ? 16 : 32;  // wide results cost more to merge
  static constexpr int kColumnWarps = kWide ? 4 : 1;
  static constexpr int kRowWarps = !kPrefill ? 1 : kWide ? 2 : 4;
  static constexpr int kHalves = kClustered ? 1 : 2;  // the halves of mma's 16 rows that are used
  static constexpr int kRows = 8 * kHalves * kRowWarps;
  static constexpr int kRings = kClustered ? 4 : 1;
  static constexpr int kRingThreads = 32 * kColumnWarps * kRowWarps;
  static constexpr int kThreads = kRings * kRingThreads;
  // Widening codes keeps a warp busy, so a third block hides the others' starts and ends better than a third
  // stage.
  static constexpr bool kCrowded = kFp8 && kClustered;
  static constexpr int kBlocksPerSm = kCrowded ? 3 : 256 / kThreads;  // as many as the registers allow
  static constexpr int kBf16Stages = (kWide ? 2 : 3) + (kPrefill && !(kWide && kCompact) ? 1 : 0);
  static constexpr int kFp8Stages =
      kWide ? (kPrefill && kCompact ? 2 : 4) : (kCrowded ? 2 : 3) * 32 * 128 / (kKvTileKeys * kKey);
  static constexpr int kStages = kFp8 ? kFp8Stages : kBf16Stages;
  // Where shared memory is short, the queries borrow the last stage.
  static constexpr int kEarlyStages = kClustered || (kWide && !kCompact) ? kStages : kStages - 1;

  using Stage =
      std::conditional_t<kFp8, CodeStage<kKvTileKeys, kEntryWidth>, SwizzledRows<kKvTileKeys, kEntryWidth>>;
  using Queries = SwizzledRows<kRows, kKey>;
  using Scores = float4[kRowWarps][kColumnWarps][kKvTileKeys / 8][kColumnWarps > 1 ? 32 : 1];

  // One split's results, for the 8 rows of a clustered tile.
  template <int kWidth>
  struct Results {
    float values[8][kWidth];
    SoftmaxState states[8];
  };

  union Ring {
    Stage stages[kStages];
    Results<kValue + 8> result;  // padded to spread over the banks
  };

  struct Shared {
    union {
      Ring rings[kRings];
      struct {
        Stage early[kRings * kEarlyStages];
        Queries queries;
        Rotations rotations;
      } start;  // overlays the rings until the queries are in registers
    };
    alignas(16) bf16 newest[kEntryWidth];  // the cache entry that this block makes
    Scores scores;
    SoftmaxState sinks[8];
    Inbox<Results<kClustered ? kValue : 4>> inbox;
  };
  static_assert(sizeof(Ring) == kStages * sizeof(Stage) &&
                kBlocksPerSm * (sizeof(Shared) + 1024) <= 228 << 10);
};

// Weighted sums of values, as the accumulators hold them: a thread has two columns in each 8, of row lane / 4
// and of the row 8 below.
template <int kColumns>
struct RowSums {
  float values[kColumns / 8][4] = {};
  SoftmaxState states[2] = {SoftmaxState::none(), SoftmaxState::none()};

  __device__ void add(const RowSums& part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Merge merge(states[half], part.states[half]);
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i)
        merge(values[i / 2][2 * half + i % 2], part.values[i / 2][2 * half + i % 2]);
    }
  }
};

template <class Shape>
class WarpRows {
 public:
  static constexpr int kKeyColumns = Shape::kKeyWidth / Shape::kColumnWarps;
  static constexpr int kValueColumns = Shape::kValueWidth / Shape::kColumnWarps;
  using Sums = RowSums<kValueColumns>;

  // With only 8 rows, the product V^T P^T fills mma's tile, and needs half the registers. Then values[j] has
  // columns 16 * j + 2 * (lane / 4) and the next, each of rows 2 * (lane % 4) and the next.
  static constexpr bool kTransposed = Shape::kCrowded;

  __device__ static int own_row(int half) { return 16 * row_warp() + 8 * half + lane() / 4; }

  // The first column of a thread's j-th pair of finished sums. In FP8 it has four neighbours in each 16.
  __device__ static int own_column(int j = 0) {
    return kValueColumns * column_warp() +
           (Shape::kFp8 ? lane() % 4 * 4 + j / 2 * 16 + j % 2 * 2 : lane() % 4 * 2 + 8 * j);
  }

  __device__ WarpRows(const AttentionOp& op, typename Shape::Queries& queries, int upper_position,
                      int lower_position)
      : positions_{upper_position, lower_position},
        window_(op.window > 0 ? op.window : INT32_MAX),
        scale_(op.scale * kLog2E),
        split_(op.cache.split) {
    if constexpr (Shape::kFp8) scale_ *= Codes::kFactor;
#pragma unroll
    for (int k = 0; k < kKeyColumns / 16; ++k) {
      if constexpr (Shape::kFp8) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint2 four = *reinterpret_cast<const uint2*>(queries.at(
              own_row(half % Shape::kHalves), kKeyColumns * column_warp() + lane() % 4 * 4, 0, 16 * k));
          queries_[k][half] = kLatent ? four.x : Codes::raised(four.x);
          queries_[k][2 + half] = kLatent ? four.y : Codes::raised(four.y);
        }
      } else {
        ptx::ldmatrix(queries_[k], queries.at(16 * row_warp() + lane() % (8 * Shape::kHalves),
                                              kKeyColumns * column_warp() + lane() / 16 * 8, 0, 16 * k));
      }
    }
  }

  // Adds one KV tile to the online softmax. A row's denominator stays spread over its four threads until
  // finish().
  __device__ void take_kv_tile(typename Shape::Stage& entries, int kv_tile, typename Shape::Scores& exchange,
                               Sums& sums) const {
    float scores[kTiles][4] = {};
    score(entries, scores);
    if constexpr (Shape::kColumnWarps > 1) add_across_warps(exchange, scores);
    weigh(kv_tile * Shape::kKvTileKeys, scores, sums);
    add_values(entries, scores, sums);
  }

  __device__ static void finish(Sums& sums) {
#pragma unroll
    for (int half = 0; half < Shape::kHalves; ++half)
      sums.states[half].sum = sum_of_lanes<4>(sums.states[half].sum);
    if constexpr (kTransposed) {
#pragma unroll
      for (int i = 0; i < kValueColumns / 4; ++i) sums.values[i / 4][i % 4] *= Codes::kFactor;
    } else if constexpr (Shape::kFp8) {
      const Sums apart = sums;  // by even and odd columns
#pragma unroll
      for (int i = 0; i < kValueColumns / 2; ++i) {
        const int j = i / 4, half = i / 2 % 2;
        sums.values[j][i % 4] = __fmul_rn(apart.values[j / 2 * 2 + i % 2][2 * half + j % 2], Codes::kFactor);
      }
    }
  }

 private:
  using Entries = SwizzledRows<Shape::kKvTileKeys, Shape::kEntryWidth>;
  using Codes = CodeStage<Shape::kKvTileKeys, Shape::kEntryWidth>;

  static constexpr int kTiles = Shape::kKvTileKeys / 8;
  static constexpr bool kLatent = Shape::kValueColumn == 0;

  __device__ static int lane() { return WarpTeam::rank(); }
  __device__ static int column_warp() { return static_cast<int>(threadIdx.x / 32 % Shape::kColumnWarps); }
  __device__ static int row_warp() {
    return static_cast<int>(threadIdx.x / 32 / Shape::kColumnWarps % Shape::kRowWarps);
  }

  // S = Q K^T, over this warp's columns.
  __device__ void score(Entries& entries, float (&scores)[kTiles][4]) const {
#pragma unroll
    for (int k = 0; k < kKeyColumns / 16; ++k) {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        uint32_t keys[4];
        ptx::ldmatrix(keys, entries.at(lane() / 16 * 8 + lane() % 8,
                                       kKeyColumns * column_warp() + lane() / 8 % 2 * 8, 8 * tile, 16 * k));
        ptx::mma_bf16(scores[tile], queries_[k], keys[0], keys[1]);
        ptx::mma_bf16(scores[tile + 1], queries_[k], keys[2], keys[3]);
      }
    }
  }

  // A thread gets four neighbouring columns in each 16, of one key in each tile. A latent key has two scales,
  // so they multiply its codes and not its score.
  __device__ void score(Codes& codes, float (&scores)[kTiles][4]) const {
    const int first = kKeyColumns * column_warp();
    const int first_part = split_ - first - lane() % 4 * 4;
    uint32_t scales[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      scales[tile] = Codes::raised(codes.scales[8 * tile + lane() / 4]);
#pragma unroll
    for (int col = 0; col < kKeyColumns; col += Codes::kColumnsAtOnce) {
      uint32_t keys[4];
      ptx::ldmatrix(keys, codes.own_row(first, col));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int tile = i % kTiles, k = col / 16 + i / kTiles;
        const auto pair = [&](int low) {
          const uint32_t plain = Codes::widen(keys[i], low, low + 1);
          return kLatent ? times(plain, __byte_perm(scales[tile], 0, 16 * k < first_part ? 0x1010 : 0x3232))
                         : plain;
        };
        ptx::mma_bf16(scores[tile], queries_[k], pair(0), pair(2));
      }
    }
    if constexpr (!kLatent) scale_scores(codes, scores);
  }

  __device__ static void scale_scores(const Codes& codes, float (&scores)[kTiles][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const uint2 both = codes.own_scales(i / 4);
      const float scale = __uint_as_float((i % 2 == 0 ? both.x : both.y) << 16);
      // An infinite scale becomes NaN, since a score of minus infinity would hide it.
      scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], fmaf(scale, 0, scale));
    }
  }

  __device__ static void add_across_warps(typename Shape::Scores& exchange, float (&scores)[kTiles][4]) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      exchange[row_warp()][column_warp()][tile][lane()] = bits_as<float4>(scores[tile]);
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto of = [&](int warp) { return exchange[row_warp()][warp][tile][lane()]; };
      const float4 parts[4] = {of(0), of(1), of(2), of(3)};
      scores[tile][0] = (parts[0].x + parts[1].x) + (parts[2].x + parts[3].x);
      scores[tile][1] = (parts[0].y + parts[1].y) + (parts[2].y + parts[3].y);
      scores[tile][2] = (parts[0].z + parts[1].z) + (parts[2].z + parts[3].z);
      scores[tile][3] = (parts[0].w + parts[1].w) + (parts[2].w + parts[3].w);
    }
  }

  // Turns scores into weights. A row that sees none of these keys stays exactly as it was.
  __device__ void weigh(int first_key, float (&scores)[kTiles][4], Sums& sums) const {
    float decays[2] = {1, 1};
#pragma unroll
    for (int half = 0; half < Shape::kHalves; ++half) {
      const auto own = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
      float top = -INFINITY;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const uint32_t age = positions_[half] - (first_key + i / 2 * 8 + lane() % 4 * 2 + i % 2);
        own(i) = age < window_ ? __fmul_rn(own(i), scale_) : -INFINITY;
        top = fmaxf(top, own(i));
      }
      SoftmaxState& state = sums.states[half];
      decays[half] = state.raise(max_of_lanes<4>(top));
      float added = 0;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) added += own(i) = state.weight(own(i));
      state.sum = fmaf(state.sum, decays[half], added);
    }
    if (__all_sync(kAllLanes, decays[0] == 1 && decays[1] == 1)) return;
    if constexpr (kTransposed) {
      const float of_rows[2] = {__shfl_sync(kAllLanes, decays[0], lane() % 4 * 8),
                                __shfl_sync(kAllLanes, decays[0], lane() % 4 * 8 + 4)};
#pragma unroll
      for (int i = 0; i < kValueColumns / 4; ++i) sums.values[i / 4][i % 4] *= of_rows[i % 2];
    } else {
#pragma unroll
      for (int i = 0; i < kValueColumns / 2; ++i) sums.values[i / 4][i % 4] *= decays[i / 2 % 2];
    }
  }

  // The weights of a tile and the next, rounded to BF16, as an A fragment.
  __device__ static void pack(const float (&weights)[kTiles][4], int tile, uint32_t (&packed)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      packed[i] = i % 2 >= Shape::kHalves
                      ? 0
                      : pack_bf16(weights[tile + i / 2][i % 2 * 2], weights[tile + i / 2][i % 2 * 2 + 1]);
  }

  // O += P V.
  __device__ static void add_values(Entries& entries, const float (&weights)[kTiles][4], Sums& sums) {
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      uint32_t packed[4];
      pack(weights, tile, packed);
#pragma unroll
      for (int j = 0; j < kValueColumns / 8; j += 2) {
        uint32_t values[4];
        ptx::ldmatrix_transposed(
            values, entries.at(lane() % 16, kValueColumns * column_warp() + lane() / 16 * 8, 8 * tile,
                               Shape::kValueColumn + 8 * j));
        ptx::mma_bf16(sums.values[j], packed, values[0], values[1]);
        ptx::mma_bf16(sums.values[j + 1], packed, values[2], values[3]);
      }
    }
  }

  // A thread gets two neighbouring columns of two keys in each tile. So of 16 columns, one product makes the
  // even and another the odd.
  __device__ static void add_values(Codes& codes, const float (&weights)[kTiles][4], Sums& sums) {
    uint32_t packed[kTiles / 2][4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (tile % 2 == 0) pack(weights, tile, packed[tile / 2]);
      const uint2 both = codes.own_scales(tile);
      const uint32_t scales = Codes::raised(ptx::prmt(both.x, both.y, kLatent ? 0x5410 : 0x7632));
#pragma unroll
      for (int half = 0; half < Shape::kHalves; ++half) {
        uint32_t& pair = packed[tile / 2][tile % 2 * 2 + half];
        pair = times(pair, scales);
      }
    }
#pragma unroll
    for (int col = 0; col < kValueColumns; col += Codes::kColumnsAtOnce) {
      uint32_t values[4];
      ptx::ldmatrix_transposed(values,
                               codes.own_row(kValueColumns * column_warp(), Shape::kValueColumn + col));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const int j = col / 16 + i / kTiles;
        const auto& own = packed[i % kTiles / 2];
        const uint32_t pairs[4] = {Codes::widen(values[i], 0, 2), Codes::widen(values[i], 1, 3),
                                   Codes::widen(values[i + 1], 0, 2), Codes::widen(values[i + 1], 1, 3)};
        if constexpr (kTransposed) {
          ptx::mma_bf16(sums.values[j], pairs, own[0], own[2]);
        } else {
          ptx::mma_bf16(sums.values[2 * j], own, pairs[0], pairs[2]);
          ptx::mma_bf16(sums.values[2 * j + 1], own, pairs[1], pairs[3]);
        }
      }
    }
  }

  uint32_t queries_[kKeyColumns / 16][4];
  int positions_[2];
  uint32_t window_;
  float scale_;
  int split_;
};

}  // namespace expertly::gpu
