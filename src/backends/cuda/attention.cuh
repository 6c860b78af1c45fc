// Paged causal attention on mma.sync, for GQA and absorbed MLA. It decodes, and does the prefill that no
// faster kernel takes. A thread block has rows that share a KV head, and a ring of their keys and values.
//
// In decoding, a ring serves as little as one warp, so that an SM has many, each with its own copies in
// flight.
#pragma once

#include "backends/cuda/attention_merge.h"
#include "backends/cuda/attention_ring.cuh"
#include "backends/cuda/attention_rows.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/quantize.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {

struct AttentionParams {
  AttentionOp op;
  SplitResults results;
  bool streams = false;  // the keys leave L2 first
  bool rotates = false;  // whether the kernel first does `rope`
  RopeOp rope{};
  QuantizeOp rounded{};  // if it has rows, a cluster stores this in place of y
};

template <class Shape>
class AttentionBlock {
 public:
  __device__ AttentionBlock(const AttentionParams& params, typename Shape::Shared& shared,
                            const QueryTile& tile, int kv_head)
      : params_(params),
        op_(params.op),
        shared_(shared),
        memory_(shared.rings[Ring::index()]),
        tile_(tile),
        kv_head_(kv_head),
        group_(op_.group()),
        first_position_(op_.batch.positions[tile.first_token]),
        walk_(params.results.splits, Shape::kKvTileKeys, op_.window, position_of(0),
              position_of(tile.rows - 1)),
        first_split_(Shape::kClustered
                         ? Shape::kRings * static_cast<int>(Cluster::block_rank()) + Ring::index()
                         : static_cast<int>(blockIdx.y)),
        end_split_(Shape::kApart ? ::min(first_split_ + 1, walk_.splits) : walk_.splits),
        ring_(op_, memory_, tile.sequence, kv_head, position_of(tile.rows - 1) + (rotates() ? 0 : 1), walk_,
              first_split_, end_split_, !Shape::kPrefill && params.streams) {}

  __device__ void run() {
    if (!Shape::kClustered && first_split_ >= walk_.splits) return;
    // Prologue: start the first copies, and bring the queries into registers.
    start();
    const Rows rows(op_, shared_.start.queries, position_of(Rows::own_row(0)), position_of(Rows::own_row(1)));
    if constexpr (Shape::kEarlyStages < Shape::kStages) ring_.refill(Shape::kEarlyStages);

    // Main loop and epilogue. Splits merge within the cluster, or in a second kernel, or here, one after
    // another.
    if constexpr (Shape::kClustered) {
      store_in_block(first_split_ < end_split_ ? take_split(rows, first_split_) : Sums{});
      __syncthreads();
      merge_rings();
      if (exchanges()) merge_blocks();
    } else if constexpr (Shape::kApart) {
      store_split(take_split(rows, first_split_));
    } else {
      Sums total;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        total.states[half] = SoftmaxState::of_sink(op_.sinks, head_of(Rows::own_row(half)));
      for (int split = 0; split < end_split_; ++split) total.add(take_split(rows, split));
      store(total);
    }
  }

 private:
  using Ring = KeyRing<Shape>;
  using Rows = WarpRows<Shape>;
  using Sums = typename Rows::Sums;

  __device__ bool rotates() const { return !Shape::kPrefill && params_.rotates; }
  __device__ int slot() const { return op_.batch.cache_slots[tile_.first_token]; }
  __device__ static bool exchanges() { return Shape::kClustered && Cluster::size() > 1; }

  // A row past the tile's end stands for its last row.
  __device__ int row_in_sequence(int row) const { return tile_.first_row + ::min(row, tile_.rows - 1); }
  __device__ int token_of(int row) const { return Shape::kPrefill ? row_in_sequence(row) / group_ : 0; }
  __device__ int position_of(int row) const { return first_position_ + token_of(row); }
  __device__ int head_of(int row) const { return (kv_head_ - token_of(row)) * group_ + row_in_sequence(row); }
  __device__ int64_t index_of(int row) const {
    return int64_t{tile_.first_token + token_of(row)} * op_.heads + head_of(row);
  }

  // Fills the early stages, and fetches or makes the queries. With fused RoPE, older cache entries are
  // fetched before the grid dependency wait, so no kernel that may still be running can be their writer
  // (RopeAttentionOp).
  __device__ void start() {
    if (exchanges()) shared_.inbox.open();
    if (!rotates()) grid_dependency_wait();
#pragma unroll 1
    for (int stage = 0; stage < Shape::kEarlyStages; ++stage) ring_.fetch_next(stage);
    if (Shape::kClustered && threadIdx.x < Shape::kRows)
      shared_.sinks[threadIdx.x] = SoftmaxState::of_sink(op_.sinks, head_of(static_cast<int>(threadIdx.x)));
    pad_queries();
    if (exchanges()) shared_.inbox.await_opening();
    if (rotates()) {
      make_queries();
    } else {
      fetch_queries(op_.key_width);
    }
    ptx::cp_async_wait_all();
    __syncthreads();
  }

  // Normalises and rotates the queries, and makes the new cache entry too if this block will read it.
  __device__ void make_queries() {
    const RopeOp& rope = params_.rope;
    shared_.start.rotations.fill(rope.rope, first_position_);
    newest_ = Ring::fitted(op_.cache).bytes(slot(), kv_head_);
    __syncthreads();
    const int first_head = head_of(0);
    const bool has_newest = Shape::kClustered || !Shape::kApart || walk_.has_last_kv_tile(first_split_);
    rope_token(
        rope, tile_.first_token, shared_.start.rotations, {first_head, tile_.rows},
        {kv_head_, has_newest ? 1 : 0},
        [&](bool is_query, int head) {
          const int row = head - first_head;
          return is_query ? RopeTarget{shared_.start.queries.rows[row], Shape::Queries::swizzle(row)}
                          : RopeTarget{shared_.newest};
        },
        [&] {
          grid_dependency_wait();
          if (rope.query.column > 0) fetch_queries(rope.query.column);
        });
  }

  // Calls body(row, column) for this thread's first run of 8 in each of its rows.
  template <class Body>
  __device__ static void for_own_query_rows(const Body& body) {
#pragma unroll
    for (int first = 0; first < Shape::kRows; first += Shape::kThreads / kRowLanes) {
      const int row = first + static_cast<int>(threadIdx.x / kRowLanes);
      if (row < Shape::kRows) body(row, static_cast<int>(threadIdx.x % kRowLanes * 8));
    }
  }

  __device__ void pad_queries() const {
    for_own_query_rows([&](int row, int first) {
#pragma unroll 1
      for (int col = first + (row < tile_.rows ? op_.key_width : 0); col < Shape::kKeyWidth;
           col += 8 * kRowLanes)
        *reinterpret_cast<uint4*>(shared_.start.queries.at(row, col)) = {};
    });
  }

  // Starts to copy the first `width` columns of the tile's queries.
  __device__ void fetch_queries(int width) const {
    for_own_query_rows([&](int row, int first) {
      const bf16* from = op_.queries + index_of(row) * op_.key_width + first;
      const int left = row < tile_.rows ? width - first : 0;
#pragma unroll
      for (int col = 0; col < Shape::kKeyWidth; col += 8 * kRowLanes) {
        if (col >= left) break;
        ptx::cp_async16(ptx::shared_address(shared_.start.queries.at(row, first, 0, col)), from + col, true);
      }
    });
  }

  __device__ Sums take_split(const Rows& rows, int split) {
    Sums sums;
    int kv_tile = walk_.start(split);
    do {
      ring_.await_oldest();
      if (rotates() && kv_tile == walk_.end - 1) add_newest();
      rows.take_kv_tile(memory_.stages[stage_], kv_tile, shared_.scores, sums);
      ring_.refill(stage_);
      stage_ = stage_ == Shape::kStages - 1 ? 0 : stage_ + 1;
      kv_tile += walk_.splits;
    } while (kv_tile < walk_.end);
    Rows::finish(sums);
    return sums;
  }

  // Puts this token's own entry in the ring and in the cache. The ring fetched only the older ones.
  // In FP8, the token sees it rounded, as later tokens will.
  __device__ void add_newest() const {
    static_assert(Shape::kEntryWidth <= 8 * Shape::kRingThreads);
    const KvCache cache = Ring::fitted(op_.cache);
    auto& stage = memory_.stages[stage_];
    const int key = first_position_ & (Shape::kKvTileKeys - 1);
    const int col = 8 * Ring::thread();
    const int source = ring_.source_of(col);
    const auto store = [&]<class Run>(Run run, void* in_ring, void* in_cache) {
      *static_cast<Run*>(in_ring) = run;
      if (tile_.first_row == 0) *static_cast<Run*>(in_cache) = run;
    };
    if constexpr (Shape::kFp8) {
      const EntryEncoder encoder(cache, shared_.newest);
      if (source >= 0) store(encoder.codes(source), stage.at(key, col), newest_ + source);
      if (col == 0) store(encoder.scales(), stage.scales + key, cache.scales(slot(), kv_head_));
    } else if (source >= 0) {
      store(*reinterpret_cast<const uint4*>(shared_.newest + source), stage.at(key, col),
            newest_ + 2 * source);
    }
    Ring::sync();
  }

  // Stores one row's softmax state and unnormalised sums, padding columns included.
  __device__ static void store_row(const Sums& sums, int half, SoftmaxState* state, float* values) {
    if (Rows::own_column() == 0) *state = sums.states[half];
#pragma unroll
    for (int j = 0; j < Rows::kValueColumns / 8; ++j)
      *reinterpret_cast<float2*>(values + Rows::own_column(j)) = {sums.values[j][2 * half],
                                                                  sums.values[j][2 * half + 1]};
  }

  __device__ void store_in_block(const Sums& sums) const {
    auto& result = memory_.result;
    if constexpr (Rows::kTransposed) {
      const int lane = WarpTeam::rank();
      if (lane % 4 == 0) result.states[Rows::own_row(0)] = sums.states[0];
#pragma unroll
      for (int i = 0; i < Shape::kValueWidth / 8; ++i) {
        const float* four = sums.values[i / 2];
        *reinterpret_cast<float2*>(&result.values[lane % 4 * 2 + i % 2][i / 2 * 16 + lane / 4 * 2]) = {
            four[i % 2], four[2 + i % 2]};
      }
    } else {
      store_row(sums, 0, &result.states[Rows::own_row(0)], result.values[Rows::own_row(0)]);
    }
  }

  __device__ void store_split(const Sums& sums) const {
    const SplitResults& results = params_.results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Rows::own_row(half) >= tile_.rows) break;
      const int64_t index = index_of(Rows::own_row(half)) * results.splits.max_splits + first_split_;
      store_row(sums, half, results.states + index, results.values + index * Shape::kValueWidth);
    }
  }

  __device__ void store(const Sums& total) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Rows::own_row(half) >= tile_.rows) break;
      const SoftmaxState state = total.states[half];
      bf16* y = op_.y + index_of(Rows::own_row(half)) * op_.value_width;
#pragma unroll
      for (int j = 0; j < Rows::kValueColumns / 8; ++j) {
        const int col = Rows::own_column(j);
        const float* pair = total.values[j] + 2 * half;
        if (col < op_.value_width)
          *reinterpret_cast<uint32_t*>(y + col) =
              pack_bf16(state.normalized(pair[0]), state.normalized(pair[1]));
      }
    }
  }

  // Merges the splits of this block's warps, and sends each row to the block that finishes it. In a cluster
  // of n blocks, block b finishes rows b, b + n, and so on.
  __device__ void merge_rings() const {
    constexpr int kColumns = Shape::kValueWidth / 16;
    const uint32_t row = threadIdx.x / 16;
    const int col = static_cast<int>(threadIdx.x % 16 * kColumns);
    if (row >= Shape::kRows) return;
    Partial<kColumns> total{Cluster::block_rank() == 0 ? shared_.sinks[row] : SoftmaxState::none()};
    total.template add<Shape::kRings>([&](int ring) {
      const auto& result = shared_.rings[ring].result;
      return Partial<kColumns>::load(&result.states[row], &result.values[row][col]);
    });
    if (!exchanges()) return store(total, static_cast<int>(row), col);

    const auto& inbox = shared_.inbox;
    const uint32_t block = row & (Cluster::size() - 1);
    const uint32_t inbox_row = row - block + Cluster::block_rank();
#pragma unroll
    for (int i = 0; i < kColumns; i += 4) {
      const float* run = total.values.at + i;
      inbox.send(block, &inbox.contents.values[inbox_row][col + i], float4{run[0], run[1], run[2], run[3]});
    }
    if (col == 0)
      inbox.send(block, &inbox.contents.states[inbox_row], float2{total.state.top, total.state.sum});
  }

  // Merges what the cluster's blocks sent here, in their order.
  __device__ void merge_blocks() const {
    constexpr int kRowThreads = Shape::kValueWidth / 4;
    const auto& contents = shared_.inbox.contents;
    const int blocks = static_cast<int>(Cluster::size());
    const int col = static_cast<int>(threadIdx.x % kRowThreads * 4);
    shared_.inbox.await_contents();
    for (int inbox_row = static_cast<int>(threadIdx.x / kRowThreads) * blocks; inbox_row < Shape::kRows;
         inbox_row += Shape::kThreads / kRowThreads * blocks) {
      Partial<4> total{SoftmaxState::none()};
      total.add<Cluster::kMaxBlocks>([&](int i) {
        return i < blocks
                   ? Partial<4>::load(&contents.states[inbox_row + i], &contents.values[inbox_row + i][col])
                   : Partial<4>{SoftmaxState::none()};
      });
      store(total, inbox_row + static_cast<int>(Cluster::block_rank()), col);
    }
  }

  template <int kColumns>
  __device__ void store(const Partial<kColumns>& total, int row, int col) const {
    if constexpr (Shape::kValueWidth == kScaleBlock) {
      if (params_.rounded.rows > 0) {
        return store_rounded(
            params_.rounded, index_of(row) * kScaleBlock + col, total.outputs().at,
            [](float own) { return max_of_lanes<kScaleBlock / kColumns>(own); }, row < tile_.rows);
      }
    }
    if (row < tile_.rows && col < op_.value_width) total.store(op_.y + index_of(row) * op_.value_width + col);
  }

  const AttentionParams& params_;
  const AttentionOp& op_;
  typename Shape::Shared& shared_;
  typename Shape::Ring& memory_;
  QueryTile tile_;
  int kv_head_, group_;
  int first_position_;
  KeyWalk walk_;
  int first_split_, end_split_;
  Ring ring_;
  int stage_ = 0;
  uint8_t* newest_ = nullptr;  // where the cache keeps this token's entry
};

// The grid's x is tiles * KV heads * blocks in a cluster. Its y is the split, in the `apart` form.
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kCrowded ? Shape::kBlocksPerSm : 1)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(128) uint4 attention_memory[];
  if (Shape::kClustered && !kCompiledForHopper) return;
  const AttentionOp& op = params.op;
  launch_dependents();
  const int cluster =
      static_cast<int>(blockIdx.x) / (Shape::kClustered ? static_cast<int>(Cluster::size()) : 1);
  const int index = cluster / op.cache.heads;
  const QueryTile tile = Shape::kPrefill ? QueryTile::of_prefill(op.batch, op.group(), Shape::kRows, index)
                                         : QueryTile::of_decoding(op.group(), Shape::kRows, index);
  if (tile.rows == 0) return;
  using Fitted = std::conditional_t<kCompiledForHopper, Shape, typename Shape::Compact>;
  AttentionBlock<Fitted>(params, *reinterpret_cast<typename Fitted::Shared*>(attention_memory), tile,
                         cluster % op.cache.heads)
      .run();
}

}  // namespace expertly::gpu
