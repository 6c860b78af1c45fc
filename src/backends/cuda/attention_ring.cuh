// Copies the keys and values of some splits into a ring in shared memory, a KV tile at a time.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {

constexpr int kRowLanes = 8;  // so many lanes copy 128 bytes of a row together

template <class Shape>
class KeyRing {
 public:
  __device__ static int index() {
    return Shape::kRings > 1 ? static_cast<int>(threadIdx.x / Shape::kRingThreads) : 0;
  }
  __device__ static int thread() { return static_cast<int>(threadIdx.x % Shape::kRingThreads); }
  __device__ static void sync() { Shape::kRingThreads > 32 ? __syncthreads() : __syncwarp(); }

  // Cache slots from position `keys` on may hold anything, even NaN, so they arrive as zeros.
  __device__ KeyRing(const AttentionOp& op, typename Shape::Ring& memory, int sequence, int kv_head, int keys,
                     const KeyWalk& walk, int first_split, int end_split)
      : op_(op),
        memory_(memory),
        walk_(walk),
        block_table_(op.batch.pages + op.batch.page_starts[sequence]),
        own_entries_(op.cache.entry(own_key(), kv_head) + own_column()),
        keys_(keys),
        split_(first_split),
        end_split_(end_split),
        kv_tile_(walk.start(first_split)),
        page_(page_of(kv_tile_)) {}

  // Always commits one group of copies, so that they can be counted.
  __device__ void fetch_next(int stage) {
    if (split_ < end_split_) {
      const bf16* from = next_entries();
      const int keys = keys_ - kv_tile_ * Shape::kKvTileKeys - own_key();
      kv_tile_ += walk_.splits;
      if (kv_tile_ >= walk_.end) kv_tile_ = walk_.start(++split_);
      page_ = page_of(kv_tile_);
      auto& to = memory_.stages[stage];
      is_padded() ? copy_padded(to, from, keys) : copy_exact(to, from, keys);
    }
    ptx::cp_async_commit();
  }

  // The sync keeps the copies from overwriting a stage that another thread still reads.
  __device__ void refill(int stage) {
    sync();
    fetch_next(stage);
  }

  __device__ void await_oldest() const {
    ptx::cp_async_wait<Shape::kStages - 1>();
    sync();
  }

  // The column of a cache entry that belongs in this column of a stage, or -1 for padding.
  __device__ int source_of(int column) const {
    if (column < op_.key_width) return column;
    const int in_value = column - Shape::kValueColumn;
    return in_value >= 0 && in_value < op_.value_width ? op_.value_column + in_value : -1;
  }

 private:
  static constexpr int kKeysAtOnce = Shape::kRingThreads / kRowLanes;
  static_assert(Shape::kKvTileKeys % kKeysAtOnce == 0);

  __device__ static int own_key() { return thread() / kRowLanes; }
  __device__ static int own_column() { return static_cast<int>(threadIdx.x % kRowLanes * 8); }

  __device__ bool is_padded() const {
    return op_.cache.width != Shape::kEntryWidth || op_.key_width != Shape::kKeyWidth ||
           op_.value_column != Shape::kValueColumn;
  }

  __device__ const bf16* next_entries() const {
    const uint32_t row =
        page_ * op_.cache.heads * kPageTokens + (kv_tile_ * Shape::kKvTileKeys & (kPageTokens - 1));
    return own_entries_ + uint64_t{row} * static_cast<uint32_t>(op_.cache.width);
  }

  __device__ int page_of(int kv_tile) const {
    return block_table_[static_cast<uint32_t>(::min(kv_tile, walk_.end - 1)) /
                        (kPageTokens / Shape::kKvTileKeys)];
  }

  __device__ static void copy_exact(typename Shape::Stage& to, const bf16* from, int keys) {
#pragma unroll
    for (int key = 0; key < Shape::kKvTileKeys; key += kKeysAtOnce) {
#pragma unroll
      for (int col = 0; col < Shape::kEntryWidth; col += 8 * kRowLanes)
        ptx::cp_async16(ptx::shared_address(to.at(own_key(), own_column(), key, col)),
                        from + key * Shape::kEntryWidth + col, key < keys);
    }
  }

  __device__ void copy_padded(typename Shape::Stage& to, const bf16* from, int keys) const {
#pragma unroll 1
    for (int col = 0; col < Shape::kEntryWidth; col += 8 * kRowLanes) {
      const int source = source_of(own_column() + col);
#pragma unroll
      for (int key = 0; key < Shape::kKvTileKeys; key += kKeysAtOnce) {
        ptx::cp_async16(ptx::shared_address(to.at(own_key(), own_column() + col, key)),
                        from + key * op_.cache.width + ::max(source, 0) - own_column(),
                        key < keys && source >= 0);
      }
    }
  }

  const AttentionOp& op_;
  typename Shape::Ring& memory_;
  KeyWalk walk_;
  const int* block_table_;
  const bf16* own_entries_;  // this thread's first piece of page 0
  int keys_;
  int split_, end_split_, kv_tile_, page_;  // where the next fetch reads
};

}  // namespace expertly::gpu
