// Copies the keys and values of some splits into a ring in shared memory, a KV tile at a time.
// FP8 entries arrive at the end of their stage and are widened in place, so the arithmetic sees only BF16.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/mma.cuh"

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
    cache.dtype = Shape::kFp8 ? DType::e4m3 : DType::bf16;
    return cache;
  }

  // Cache slots from position `keys` on may hold anything, even NaN, so they arrive as zeros.
  __device__ KeyRing(const AttentionOp& op, typename Shape::Ring& memory, int sequence, int kv_head, int keys,
                     const KeyWalk& walk, int first_split, int end_split)
      : op_(op),
        memory_(memory),
        walk_(walk),
        block_table_(op.batch.pages + op.batch.page_starts[sequence]),
        cache_(fitted(op.cache)),
        own_entries_(Shape::kFp8 ? cache_.bytes(0, kv_head) + 16 * thread()
                                 : cache_.bytes(own_key(), kv_head) + 2 * own_column()),
        keys_(keys),
        split_(first_split),
        end_split_(end_split),
        kv_tile_(walk.start(first_split)),
        page_(page_of(kv_tile_)) {}

  // Always commits one group of copies, so that they can be counted.
  __device__ void fetch_next(int stage) {
    if (split_ < end_split_) {
      const uint8_t* from = next_entries();
      const int keys = keys_in(kv_tile_);
      kv_tile_ += walk_.splits;
      if (kv_tile_ >= walk_.end) kv_tile_ = walk_.start(++split_);
      page_ = page_of(kv_tile_);
      auto& to = memory_.stages[stage];
      if constexpr (Shape::kFp8) {
        copy_fp8(stage, from, keys);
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

  // How many fetched keys lie in this KV tile or after it.
  __device__ int keys_in(int kv_tile) const { return keys_ - kv_tile * Shape::kKvTileKeys; }

  __device__ uint8_t* fp8_entry(int stage, int key) const {
    return reinterpret_cast<uint8_t*>(&memory_.stages[stage + 1]) -
           (Shape::kKvTileKeys - key) * cache_.entry_bytes();
  }

  // Turns the first `keys` FP8 entries of a stage into rows of BF16, and the others into zeros. A row covers
  // only its own entry and earlier ones.
  __device__ void widen(int stage, int keys) const {
    constexpr int kRuns = Shape::kEntryWidth / (8 * kRowLanes);
#pragma unroll 1
    for (int key = own_key(); key < Shape::kKvTileKeys; key += kKeysAtOnce) {
      const uint8_t* entry = fp8_entry(stage, key);
      const float2 scales = *reinterpret_cast<const float2*>(entry + cache_.scale_offset(0));
      uint4 runs[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int source = source_of(own_column() + 8 * kRowLanes * i);
        const bool present = key < keys && source >= 0;
        const uint2 codes = present ? *reinterpret_cast<const uint2*>(entry + source) : uint2{};
        runs[i] = widen_run(codes, !present ? 0 : source < cache_.split ? scales.x : scales.y);
      }
      sync();
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        *reinterpret_cast<uint4*>(memory_.stages[stage].at(key, own_column(), 0, 8 * kRowLanes * i)) =
            runs[i];
    }
    sync();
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

  __device__ const uint8_t* next_entries() const {
    const uint32_t row =
        page_ * cache_.heads * kPageTokens + (kv_tile_ * Shape::kKvTileKeys & (kPageTokens - 1));
    return own_entries_ + uint64_t{row} * static_cast<uint32_t>(cache_.entry_bytes());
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
                        from + key * cache_.width + ::max(source, 0) - own_column(),
                        key < keys && source >= 0);
      }
    }
  }

  __device__ void copy_fp8(int stage, const uint8_t* from, int keys) const {
    const uint32_t to = ptx::shared_address(fp8_entry(stage, 0)) + 16 * thread();
    const int bytes = ::min(keys, Shape::kKvTileKeys) * cache_.entry_bytes() - 16 * thread();
#pragma unroll 4
    for (int at = 0; at < bytes; at += 16 * Shape::kRingThreads) ptx::cp_async16(to + at, from + at, true);
  }

  // Shifted into a BF16, an E4M3 reads as 2^-120 of itself. Adding -0 changes nothing, and sm_80 has no plain
  // multiplication.
  __device__ static uint4 widen_run(uint2 codes, float scale) {
    constexpr uint32_t kMinusZero = 0x80008000, kTwoTo120 = 0x7B807B80;
    const uint32_t scales = __byte_perm(__float_as_uint(scale), 0, 0x3232);
    const auto pair = [&](uint32_t word, uint32_t selector) {
      const uint32_t shifted = ptx::prmt(word, 0, selector) << 4 & 0x87F087F0;  // each code under its sign
      return ptx::fma_bf16x2(ptx::fma_bf16x2(shifted, kTwoTo120, kMinusZero), scales, kMinusZero);
    };
    return {pair(codes.x, 0x9180), pair(codes.x, 0xB3A2), pair(codes.y, 0x9180), pair(codes.y, 0xB3A2)};
  }

  const AttentionOp& op_;
  typename Shape::Ring& memory_;
  KeyWalk walk_;
  const int* block_table_;
  KvCache cache_;
  const uint8_t* own_entries_;  // this thread's first piece of page 0
  int keys_;
  int split_, end_split_, kv_tile_, page_;  // where the next fetch reads
};

}  // namespace expertly::gpu
