// Paged causal attention on mma.sync, for GQA and absorbed MLA. It decodes, and reads the prompts that no
// faster kernel takes. A thread block has rows that share a KV head, and a ring of their keys and values.
//
// In decoding, a ring serves as little as one warp, so that an SM has many, each with its own copies in
// flight.
#pragma once

#include "backends/cuda/attention_merge.h"
#include "backends/cuda/attention_rows.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/launch.cuh"

namespace expertly::gpu {

struct AttentionParams {
  AttentionOp op;
  StrandResults results;
  bool rotates = false;  // the kernel first does this:
  RopeOp rope{};
};

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void await_older_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <class Shape>
class AttentionBlock {
 public:
  __device__ AttentionBlock(const AttentionParams& params, typename Shape::Shared& shared,
                            const QueryTile& tile, int kv_head)
      : params_(params),
        op_(params.op),
        shared_(shared),
        ring_(shared.rings[own_ring()]),
        tile_(tile),
        kv_head_(kv_head),
        pages_(op_.batch.pages + op_.batch.page_starts[tile.sequence]),
        first_position_(op_.batch.positions[tile.first_token]),
        walk_(params.results.strands, Shape::kStepKeys, op_.window, position_of(0),
              position_of(tile.rows - 1)),
        cached_keys_(position_of(tile.rows - 1) + (rotates() ? 0 : 1)),
        first_strand_(Shape::kClustered ? Shape::kRings * Cluster::rank() + own_ring()
                                        : static_cast<int>(blockIdx.y)),
        end_strand_(apart() ? min(first_strand_ + 1, walk_.strands) : walk_.strands),
        next_strand_(first_strand_),
        next_step_(walk_.start(first_strand_)) {}

  __device__ void run() {
    if (!Shape::kClustered && first_strand_ >= walk_.strands) return;
    typename Rows::Sums total;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      total.masses[half] = Mass::of_sink(op_.sinks, head_of(Rows::own_row(half)));
    start();
    const Rows rows(op_, shared_.start.queries, position_of(Rows::own_row(0)), position_of(Rows::own_row(1)));
    if constexpr (Shape::kEarlyStages < Shape::kStages) refill(Shape::kEarlyStages);

    for (int strand = first_strand_, stage = 0; strand < end_strand_; ++strand) {
      typename Rows::Sums sums;
      for (int step = walk_.start(strand); step < walk_.end; step += walk_.strands) {
        await_older_copies<Shape::kStages - 1>();
        meet();
        if (rotates() && step == walk_.end - 1) add_newest(stage);
        rows.take_step(ring_.stages[stage], step, shared_.scores, sums);
        refill(stage);
        stage = stage == Shape::kStages - 1 ? 0 : stage + 1;
      }
      Rows::finish(sums);
      if (apart()) {
        store_strand(sums);
        break;
      }
      total.add(sums);
    }
    if constexpr (Shape::kClustered) merge_in_cluster();
    if (!apart()) store(total);
  }

 private:
  using Rows = WarpRows<Shape>;
  static constexpr int kRowLanes = 8;  // copy 128 bytes of a row together

  __device__ bool rotates() const { return !Shape::kPrompts && params_.rotates; }
  __device__ bool apart() const {
    return Shape::kClustered || (!Shape::kPrompts && params_.results.strands.apart);
  }
  __device__ static int own_ring() {
    return Shape::kRings > 1 ? static_cast<int>(threadIdx.x / Shape::kRingThreads) : 0;
  }
  __device__ static int rank_in_ring() { return static_cast<int>(threadIdx.x % Shape::kRingThreads); }
  __device__ static void meet() { Shape::kRingThreads > 32 ? __syncthreads() : __syncwarp(); }

  // Rows past the tile's stand for its last.
  __device__ int row_in_sequence(int row) const { return tile_.first_row + min(row, tile_.rows - 1); }
  __device__ int token_of(int row) const { return Shape::kPrompts ? row_in_sequence(row) / op_.group() : 0; }
  __device__ int position_of(int row) const { return first_position_ + token_of(row); }
  __device__ int head_of(int row) const {
    return (kv_head_ - token_of(row)) * op_.group() + row_in_sequence(row);
  }
  __device__ int64_t place_of(int row) const {
    return int64_t{tile_.first_token + token_of(row)} * op_.heads + head_of(row);
  }

  // Fills the early stages, and fetches or makes the queries. In a step that only decodes, nothing but the
  // projections has to be waited for.
  __device__ void start() {
    next_page_ = page_of(next_step_);
    if (!rotates()) await_predecessors();
#pragma unroll 1
    for (int stage = 0; stage < Shape::kEarlyStages; ++stage) fetch_next_step(stage);
    if (rotates()) {
      prefetch_norms(params_.rope);
      shared_.start.rotations.fill(params_.rope.rope, first_position_);
      newest_ = op_.cache.entry(op_.batch.cache_slots[tile_.first_token], kv_head_);
      __syncthreads();
    }
    const int first_head = head_of(0);
    const bool has_newest = Shape::kClustered || !apart() || walk_.has_last_step(first_strand_);
    const int fetched_width = rotates() ? params_.rope.query.column : op_.key_width;
    if (fetched_width > 0) await_predecessors();
    fetch_queries(fetched_width);
    await_predecessors();

    if (rotates()) {
      rope_token(params_.rope, tile_.first_token, shared_.start.rotations, {first_head, tile_.rows},
                 {kv_head_, has_newest ? 1 : 0}, [&](bool is_query, int head) {
                   return is_query ? shared_.start.queries[head - first_head] : shared_.newest;
                 });
    }
    await_copies();
    __syncthreads();
  }

  // All that RoPE does not write here, with zeros for padding.
  __device__ void fetch_queries(int width) const {
    constexpr int kRowsAtOnce = Shape::kThreads / kRowLanes;
#pragma unroll
    for (int first = 0; first < Shape::kRows; first += kRowsAtOnce) {
      const int row = first + static_cast<int>(threadIdx.x / kRowLanes);
      const bf16* from = op_.queries + place_of(row) * op_.key_width;
#pragma unroll
      for (int start = 0; start < Shape::kKeyWidth; start += 8 * kRowLanes) {
        const int col = start + static_cast<int>(threadIdx.x % kRowLanes * 8);
        if (row < tile_.rows && col >= width && col < op_.key_width) continue;
        copy16_async(shared_address(&shared_.start.queries[row][col]), from + col,
                     row < tile_.rows && col < width);
      }
    }
  }

  __device__ int page_of(int step) const {
    return pages_[min(step, walk_.end - 1) / (kPageTokens / Shape::kStepKeys)];
  }

  // Always commits one group of copies. Slots past the sequence may hold anything, so they arrive as zeros.
  __device__ void fetch_next_step(int stage) {
    if (next_strand_ < end_strand_) {
      const int first_key = next_step_ * Shape::kStepKeys;
      const bf16* from = op_.cache.entry(next_page_ * kPageTokens + first_key % kPageTokens, kv_head_);
      next_step_ += walk_.strands;
      if (next_step_ >= walk_.end) next_step_ = walk_.start(++next_strand_);
      next_page_ = page_of(next_step_);

      fetch_columns<Shape::kKeyWidth>(stage, 0, from, cached_keys_ - first_key, op_.key_width);
      if constexpr (Shape::kValueColumn > 0) {
        fetch_columns<Shape::kValueWidth>(stage, Shape::kValueColumn, from + op_.value_column,
                                          cached_keys_ - first_key, op_.value_width);
      }
    }
    commit_copies();
  }

  __device__ void refill(int stage) {
    meet();
    fetch_next_step(stage);
  }

  template <int kWidth>
  __device__ void fetch_columns(int stage, int to_column, const bf16* from, int keys, int width) const {
    constexpr int kRowsAtOnce = Shape::kRingThreads / kRowLanes;
    const int own_key = rank_in_ring() / kRowLanes;
    const int own_col = static_cast<int>(threadIdx.x % kRowLanes * 8);
    if (kRowsAtOnce > Shape::kStepKeys && own_key >= Shape::kStepKeys) return;
#pragma unroll
    for (int first = 0; first < Shape::kStepKeys; first += kRowsAtOnce) {
      const int key = first + own_key;
      const uint32_t to = shared_address(&ring_.stages[stage][key][to_column + own_col]);
      const bf16* entry = from + key * op_.cache.width + own_col;
#pragma unroll
      for (int col = 0; col < kWidth; col += 8 * kRowLanes)
        copy16_async(to + sizeof(bf16) * col, entry + col, key < keys && own_col + col < width);
    }
  }

  // Puts this token's own entry in the ring and in the cache.
  __device__ void add_newest(int stage) const {
    bf16* row = ring_.stages[stage][first_position_ % Shape::kStepKeys];
    for (int col = 8 * rank_in_ring(); col < op_.cache.width; col += 8 * Shape::kRingThreads) {
      const uint4 run = *reinterpret_cast<const uint4*>(shared_.newest + col);
      *reinterpret_cast<uint4*>(
          row + (col < op_.key_width ? col : col - op_.value_column + Shape::kValueColumn)) = run;
      if (tile_.first_row == 0) *reinterpret_cast<uint4*>(newest_ + col) = run;
    }
    meet();
  }

  // Calls body(column, pair) for each two columns of this thread that exist.
  template <class Body>
  __device__ void for_own_pairs(const typename Rows::Sums& sums, int half, const Body& body) const {
#pragma unroll
    for (int j = 0; j < Rows::kValueColumns / 8; ++j) {
      const int col = Rows::own_column() + 8 * j;
      if (col < op_.value_width) body(col, float2{sums.values[j][2 * half], sums.values[j][2 * half + 1]});
    }
  }

  __device__ void store_strand(const typename Rows::Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Rows::own_row(half);
      if (row >= tile_.rows) break;
      const int64_t index = place_of(row) * params_.results.strands.most + first_strand_;
      float* values =
          Shape::kClustered ? ring_.result.values[row] : params_.results.values + index * op_.value_width;
      if (Rows::own_column() == 0)
        (Shape::kClustered ? ring_.result.masses[row] : params_.results.masses[index]) = sums.masses[half];
      for_own_pairs(sums, half,
                    [&](int col, float2 pair) { *reinterpret_cast<float2*>(values + col) = pair; });
    }
  }

  __device__ void store(const typename Rows::Sums& total) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Rows::own_row(half) >= tile_.rows) break;
      const Mass mass = total.masses[half];
      bf16* y = op_.y + place_of(Rows::own_row(half)) * op_.value_width;
      for_own_pairs(total, half, [&](int col, float2 pair) {
        *reinterpret_cast<uint32_t*>(y + col) = pack_bf16(mass.share(pair.x), mass.share(pair.y));
      });
    }
  }

  __device__ void merge_in_cluster() const {
    Cluster::sync();
    Cluster::size() == Cluster::kMostBlocks ? merge_columns<1, 32>() : merge_columns<4, 8>();
    Cluster::leave();
  }

  template <int kColumns, int kBatch>
  __device__ void merge_columns() const {
    constexpr int kRowThreads = Shape::kValueWidth / kColumns;
    const int thread = Cluster::rank() * Shape::kThreads + static_cast<int>(threadIdx.x);
    const int col = thread % kRowThreads * kColumns;
    if (col >= op_.value_width) return;
    for (int row = thread / kRowThreads; row < tile_.rows;
         row += Cluster::size() * Shape::kThreads / kRowThreads) {
      Partial<kColumns> total{Mass::of_sink(op_.sinks, head_of(row))};
      total.template add<kBatch>(walk_.strands, [&](uint32_t strand) {
        const auto& result =
            Cluster::in_block(strand / Shape::kRings, shared_.rings)[strand % Shape::kRings].result;
        return Partial<kColumns>::load(&result.masses[row], &result.values[row][col]);
      });
      total.store(op_.y + place_of(row) * op_.value_width + col);
    }
  }

  const AttentionParams& params_;
  const AttentionOp& op_;
  typename Shape::Shared& shared_;
  typename Shape::Ring& ring_;
  QueryTile tile_;
  int kv_head_;
  const int* pages_;
  int first_position_;
  KeyWalk walk_;
  int cached_keys_;
  int first_strand_, end_strand_;
  int next_strand_, next_step_, next_page_ = 0;  // to be fetched
  bf16* newest_ = nullptr;                       // in the cache
};

// The grid is [tiles * KV heads * blocks in a cluster, other strands apart].
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    attention_kernel(const __grid_constant__ AttentionParams params) {
  extern __shared__ uint4 attention_memory[];
  const AttentionOp& op = params.op;
  admit_successor();
  const int cluster = static_cast<int>(blockIdx.x) / (Shape::kClustered ? Cluster::size() : 1);
  const int index = cluster / op.cache.heads;
  const QueryTile tile = Shape::kPrompts ? QueryTile::of_prompts(op.batch, op.group(), Shape::kRows, index)
                                         : QueryTile::of_decoding(op.group(), Shape::kRows, index);
  if (tile.rows == 0) return;
  AttentionBlock<Shape>(params, *reinterpret_cast<typename Shape::Shared*>(attention_memory), tile,
                        cluster % op.cache.heads)
      .run();
}

}  // namespace expertly::gpu
