// The producer warp, which fills the ring. A stage can last under 500 cycles, and a warp needs several for
// each instruction, so the loop over the stages does nothing that it could have done before.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/skinny/block.cuh"
#include "backends/hopper/tensor_maps.h"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper::skinny {

class Producer {
 public:
  __device__ Producer(const Problem& problem, SharedMemory memory)
      : problem_(problem),
        memory_(memory),
        ring_(uniform(ptx::shared_address(memory.bytes))),
        policy_(problem.rereads ? ptx::kEvictNormally : ptx::kEvictFirst) {}

  __device__ __forceinline__ void fetch(const Segment& segment) {
    const bool by_strips = mapped_by_strips(problem_.gemm.weights);
    const int step = problem_.box_step * (problem_.second_box > 0 ? 2 : 1);
#pragma unroll 1
    for (int first = 0; first < segment.tiles; first += kGroups) {
      const int groups = ::min(kGroups, segment.tiles - first);
      const Tile own = segment.tile(first + ::min(gpu::WarpTeam::rank(), groups - 1));
      const auto row = static_cast<uint32_t>(own.first_output);
      Coords coords[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const auto of_group = [&](uint32_t value) { return __shfl_sync(gpu::kAllLanes, value, group); };
        coords[group] = {of_group(by_strips ? 0 : row), of_group(by_strips ? row / Atom::kRows : 0),
                         of_group(own.expert)};
      }
      // Only the first round is held back, which keeps a stage and the one that it waits for in one
      // warpgroup.
      const int early = segment.is_first() && first == 0 ? problem_.early_k_tiles * groups : kMaxStages;
#pragma unroll 1
      for (int column = 0; column < problem_.k_tiles * step; column += step) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (group >= groups) break;
          await_stage(group, early);
          if (ptx::elect_one()) load(coords[group], column, group);
          advance();
        }
      }
    }
  }

 private:
  struct Coords {
    uint32_t row, strip, expert;
  };

  // Until the tokens have come, only `early` stages are on their way at once: see kEarlyBytes.
  __device__ __forceinline__ void await_stage(int group, int early) const {
    if (laps_ > 0) [[likely]] {
      await_release(memory_.empty(stage_), laps_ & 1 ^ 1);
    } else if (stage_ >= early && memory_.progress() != Progress::staged) {
      memory_.full(group, stage_ - early).wait_or_trap(0);
    }
  }

  __device__ __forceinline__ void load(const Coords& at, int column, int group) const {
    const uint32_t full = ring_ + kHeaderAt + sizeof(Barrier) * (group * kMaxStages + stage_);
    const uint32_t to = ring_ + stage_ * problem_.stage_bytes;
    ptx::mbarrier_arrive_expect_tx(full, problem_.stage_bytes);
    ptx::tma_load_5d(to, problem_.map, column, at.row, 0, at.strip, at.expert, full, policy_);
    if (problem_.second_box == 0) return;
    ptx::tma_load_5d(to + problem_.second_box, problem_.map, column + problem_.box_step, at.row, 0, at.strip,
                     at.expert, full, policy_);
  }

  __device__ void advance() {
    if (++stage_ < problem_.stages) return;
    stage_ = 0;
    ++laps_;
  }

  const Problem& problem_;
  SharedMemory memory_;
  uint32_t ring_;
  uint64_t policy_;
  int stage_ = 0;
  uint32_t laps_ = 0;
};

}  // namespace expertly::hopper::skinny
