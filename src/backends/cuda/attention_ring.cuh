// Copies the keys and values of some splits into a ring in shared memory, a KV tile at a time.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/ptx/evict.cuh"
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

  // With its format as a constant.
  __device__ static KvCache fitted(KvCache cache) {
    cache.dtype = Shape::kFp8 ? DType::u8 : DType::bf16;
    return cache;
  }

  // Cache slots from position `keys` on may hold anything, even NaN, so they arrive as zeros.
  __device__ KeyRing(const AttentionOp& op, typename Shape::Ring& memory, int sequence, int kv_head, int keys,
                     const KeyWalk& walk, int first_split, int end_split, bool streams)
      : op_(op),
        memory_(memory),
        walk_(walk),
        block_table_(op.batch.pages + op.batch.page_starts[sequence]),
        cache_(fitted(op.cache)),
        own_entries_(Shape::kFp8 ? cache_.bytes(0, kv_head)
                                 : cache_.bytes(own_key(), kv_head) + 2 * own_column()),
        policy_(streams ? ptx::evict_first_policy() : ptx::default_policy()),
        keys_(keys),
        split_(first_split),
        end_split_(end_split),
        kv_tile_(walk.start(first_split)),
        page_(page_of(kv_tile_)) {}

  // Always commits one group of copies, so that they can be counted.
  __device__ void fetch_next(int stage) {
    if (split_ < end_split_) {
      const int first_key = kv_tile_ * Shape::kKvTileKeys & (kPageTokens - 1);
      const uint8_t* from = entries_of_page(Shape::kFp8 ? 0 : first_key);
      const int keys = keys_ - kv_tile_ * Shape::kKvTileKeys;
      kv_tile_ += walk_.splits;
      if (kv_tile_ >= walk_.end) kv_tile_ = walk_.start(++split_);
      page_ = page_of(kv_tile_);
      auto& to = memory_.stages[stage];
      if constexpr (Shape::kFp8) {
        copy_codes(to, from, first_key, keys);
      } else if (const auto* entries = reinterpret_cast<const bf16*>(from); is_padded()) {
        copy_padded(to, entries, keys - own_key());
      } else {
        copy_exact(to, entries, keys - own_key());
      }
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
    return cache_.width != Shape::kEntryWidth || op_.key_width != Shape::kKeyWidth ||
           op_.value_column != Shape::kValueColumn;
  }

  __device__ const uint8_t* entries_of_page(int first_key) const {
    const uint32_t row = page_ * cache_.heads * kPageTokens + first_key;
    return own_entries_ + uint64_t{row} * static_cast<uint32_t>(cache_.entry_bytes());
  }

  __device__ int page_of(int kv_tile) const {
    return block_table_[static_cast<uint32_t>(::min(kv_tile, walk_.end - 1)) /
                        (kPageTokens / Shape::kKvTileKeys)];
  }

  __device__ void copy(void* to, const void* from, bool valid) const {
    ptx::cp_async16_streaming(ptx::shared_address(to), from, valid, policy_);
  }

  __device__ void copy_exact(typename Shape::Stage& to, const bf16* from, int keys) const {
#pragma unroll
    for (int key = 0; key < Shape::kKvTileKeys; key += kKeysAtOnce) {
#pragma unroll
      for (int col = 0; col < Shape::kEntryWidth; col += 8 * kRowLanes)
        copy(to.at(own_key(), own_column(), key, col), from + key * Shape::kEntryWidth + col, key < keys);
    }
  }

  __device__ void copy_padded(typename Shape::Stage& to, const bf16* from, int keys) const {
#pragma unroll 1
    for (int col = 0; col < Shape::kEntryWidth; col += 8 * kRowLanes) {
      const int source = source_of(own_column() + col);
#pragma unroll
      for (int key = 0; key < Shape::kKvTileKeys; key += kKeysAtOnce) {
        copy(to.at(own_key(), own_column() + col, key),
             from + key * cache_.width + ::max(source, 0) - own_column(), key < keys && source >= 0);
      }
    }
  }

  // Entries past `keys` get scales of zero.
  __device__ void copy_codes(typename Shape::Stage& to, const uint8_t* page, int first_key, int keys) const {
    // Otherwise each address that follows from it would keep its registers throughout.
    const auto own = static_cast<int>(ptx::opaque(threadIdx.x) % Shape::kRingThreads);
    if (own < Shape::kKvTileKeys)
      ptx::cp_async4(ptx::shared_address(to.scales + own),
                     page + kPageTokens * cache_.width + 4 * (first_key + own), own < keys);
    if (is_padded()) return copy_padded_codes(to, page + first_key * cache_.width, keys, own);
    const int row = own / kRowLanes, first = own % kRowLanes * 16;
    const uint8_t* from = page + (first_key + row) * Shape::kEntryWidth + first;
#pragma unroll
    for (int key = 0; key < Shape::kKvTileKeys; key += kKeysAtOnce) {
#pragma unroll
      for (int col = 0; col < Shape::kEntryWidth; col += 16 * kRowLanes) {
        if (col + 16 * kRowLanes <= Shape::kEntryWidth || col + first < Shape::kEntryWidth)
          copy(to.at(row, first, key, col), from + key * Shape::kEntryWidth + col, key < keys - row);
      }
    }
  }

  // The parts of such entries need not start on 16 bytes.
  __device__ void copy_padded_codes(typename Shape::Stage& to, const uint8_t* from, int keys, int own) const {
#pragma unroll 1
    for (int col = 4 * own; col < Shape::kEntryWidth; col += 4 * Shape::kRingThreads) {
      const int source = source_of(col);
#pragma unroll 1
      for (int key = 0; key < Shape::kKvTileKeys; ++key)
        ptx::cp_async4(ptx::shared_address(to.at(key, col)), from + key * cache_.width + ::max(source, 0),
                       key < keys && source >= 0);
    }
  }

  const AttentionOp& op_;
  typename Shape::Ring& memory_;
  KeyWalk walk_;
  const int* block_table_;
  KvCache cache_;
  const uint8_t* own_entries_;  // in page 0: this thread's first piece, or in FP8 the head's first code
  uint64_t policy_;
  int keys_;
  int split_, end_split_, kv_tile_, page_;  // where the next fetch reads
};

}  // namespace expertly::gpu
