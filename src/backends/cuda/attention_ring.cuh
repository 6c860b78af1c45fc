// Copies the keys and values of some strands into a ring in shared memory, a step at a time.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/cuda/ptx.cuh"

namespace expertly::gpu {

constexpr int kRowLanes = 8;  // copy 128 bytes of a row together

template <class Shape>
class KeyRing {
 public:
  __device__ static int index() {
    return Shape::kRings > 1 ? static_cast<int>(threadIdx.x / Shape::kRingThreads) : 0;
  }
  __device__ static int rank() { return static_cast<int>(threadIdx.x % Shape::kRingThreads); }
  __device__ static void meet() { Shape::kRingThreads > 32 ? __syncthreads() : __syncwarp(); }

  // Slots from `keys` on may hold anything, so they arrive as zeros.
  __device__ KeyRing(const AttentionOp& op, typename Shape::Ring& memory, int sequence, int kv_head, int keys,
                     const KeyWalk& walk, int first_strand, int end_strand)
      : op_(op),
        memory_(memory),
        walk_(walk),
        pages_(op.batch.pages + op.batch.page_starts[sequence]),
        own_entries_(op.cache.entry(own_key(), kv_head) + own_column()),
        keys_(keys),
        strand_(first_strand),
        end_strand_(end_strand),
        step_(walk.start(first_strand)),
        page_(page_of(step_)) {}

  // Always commits one group of copies, so that they can be counted.
  __device__ void fetch_next(int stage) {
    if (strand_ < end_strand_) {
      const bf16* from = next_entries();
      const int keys = keys_ - step_ * Shape::kStepKeys - own_key();
      step_ += walk_.strands;
      if (step_ >= walk_.end) step_ = walk_.start(++strand_);
      page_ = page_of(step_);
      auto& to = memory_.stages[stage];
      is_padded() ? copy_padded(to, from, keys) : copy_exact(to, from, keys);
    }
    end_copy_group();
  }

  __device__ void refill(int stage) {
    meet();
    fetch_next(stage);
  }

  __device__ void await_oldest() const {
    await_copy_groups_but<Shape::kStages - 1>();
    meet();
  }

  // The column of a cache entry that belongs in this column of a stage, or -1 for padding.
  __device__ int source_of(int column) const {
    if (column < op_.key_width) return column;
    const int in_value = column - Shape::kValueColumn;
    return in_value >= 0 && in_value < op_.value_width ? op_.value_column + in_value : -1;
  }

 private:
  static constexpr int kKeysAtOnce = Shape::kRingThreads / kRowLanes;
  static_assert(Shape::kStepKeys % kKeysAtOnce == 0);

  __device__ static int own_key() { return rank() / kRowLanes; }
  __device__ static int own_column() { return static_cast<int>(threadIdx.x % kRowLanes * 8); }

  __device__ bool is_padded() const {
    return op_.cache.width != Shape::kEntryWidth || op_.key_width != Shape::kKeyWidth ||
           op_.value_column != Shape::kValueColumn;
  }

  __device__ const bf16* next_entries() const {
    const uint32_t row =
        page_ * op_.cache.heads * kPageTokens + (step_ * Shape::kStepKeys & (kPageTokens - 1));
    return own_entries_ + uint64_t{row} * static_cast<uint32_t>(op_.cache.width);
  }

  __device__ int page_of(int step) const {
    return pages_[static_cast<uint32_t>(::min(step, walk_.end - 1)) / (kPageTokens / Shape::kStepKeys)];
  }

  __device__ static void copy_exact(typename Shape::Stage& to, const bf16* from, int keys) {
#pragma unroll
    for (int key = 0; key < Shape::kStepKeys; key += kKeysAtOnce) {
#pragma unroll
      for (int col = 0; col < Shape::kEntryWidth; col += 8 * kRowLanes)
        copy16_async(shared_address(to.at(own_key(), own_column(), key, col)),
                     from + key * Shape::kEntryWidth + col, key < keys);
    }
  }

  __device__ void copy_padded(typename Shape::Stage& to, const bf16* from, int keys) const {
#pragma unroll 1
    for (int col = 0; col < Shape::kEntryWidth; col += 8 * kRowLanes) {
      const int source = source_of(own_column() + col);
#pragma unroll
      for (int key = 0; key < Shape::kStepKeys; key += kKeysAtOnce) {
        copy16_async(shared_address(to.at(own_key(), own_column() + col, key)),
                     from + key * op_.cache.width + ::max(source, 0) - own_column(),
                     key < keys && source >= 0);
      }
    }
  }

  const AttentionOp& op_;
  typename Shape::Ring& memory_;
  KeyWalk walk_;
  const int* pages_;
  const bf16* own_entries_;  // in page 0
  int keys_;
  int strand_, end_strand_, step_, page_;  // the next to be fetched
};

}  // namespace expertly::gpu
