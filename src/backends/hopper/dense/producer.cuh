// The producer warp, which fills the ring. An FP8 stage lasts about 400 cycles, so the loop does little else.
#pragma once

#include "backends/hopper/dense/block.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper::dense {

class Producer {
 public:
  __device__ explicit Producer(const Block& block)
      : block_(block),
        share_(block.share),
        policy_(block.tokens < block.problem.gemm.tokens ? ptx::kEvictNormally : ptx::kEvictFirst) {}

  __device__ __forceinline__ void run() {
    const int places = share_.stages.size();
#pragma unroll 1
    do {
      if (stage_ >= share_.early_stages && block_.progress() != Progress::staged)
        block_.full(stage_ - share_.early_stages).wait_or_trap(0);
      fetch();
    } while (stage_ < places);
    if (first_ >= share_.strips) return;
    if (share_.stage_strips == 1 && first_ + 1 == share_.strips && block_.problem.shares[1].strips == 1)
      prefetch_rest();
#pragma unroll 1
    do {
      await_release(block_.empty(stage_ - places), Block::parity(stage_ - places));
      fetch();
    } while (first_ < share_.strips);
  }

 private:
  // A block of one or two strips has little that its ring cannot hold, so that waits in L2.
  __device__ __forceinline__ void prefetch_rest() const {
    const Problem& problem = block_.problem;
    const int line = (block_.first_strip + first_) * problem.strip_lines + lane() % 2 * problem.second_half;
    const int column = column_block_ + lane() / 2 * kTileBlocks;
    if (column < problem.k_tiles.size() * kTileBlocks) ptx::tma_prefetch_3d(problem.map, 0, line, column);
    __syncwarp();
  }

  __device__ __forceinline__ void fetch() {
    const Problem& problem = block_.problem;
    const int strips = ::min(share_.stage_strips, share_.strips - first_);
    const uint32_t full = ptx::shared_address(&block_.full(stage_));
    uint32_t to = ptx::shared_address(block_.weights_in(stage_));
    int line = (block_.first_strip + first_) * problem.strip_lines;
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect_tx(full, 2 * strips * problem.half_bytes);
#pragma unroll 1
      for (int strip = 0; strip < strips;
           ++strip, to += 2 * problem.half_pitch, line += problem.strip_lines) {
        ptx::tma_load_3d(to, problem.map, 0, line, column_block_, full, policy_);
        ptx::tma_load_3d(to + problem.half_pitch, problem.map, 0, line + problem.second_half, column_block_,
                         full, policy_);
      }
    }
    ++stage_;
    column_block_ += kTileBlocks;
    const bool ends_row = column_block_ == problem.k_tiles.size() * kTileBlocks;
    first_ += ends_row ? strips : 0;
    column_block_ = ends_row ? 0 : column_block_;
  }

  const Block& block_;
  const Share& share_;
  uint64_t policy_;
  int stage_ = 0, first_ = 0, column_block_ = 0;  // of the next copy; `first_` is its first strip
};

}  // namespace expertly::hopper::dense
