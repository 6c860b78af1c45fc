// The producer warp that fills one consumer warpgroup's ring. Two lanes take each strip, one for each half.
#pragma once

#include "backends/hopper/gemv/routing.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper::gemv {

class Producer {
 public:
  __device__ Producer(const Params& params, const Problem& problem, SharedMemory memory, int group)
      : params_(params), problem_(problem), memory_(memory), group_(group) {
    const int warp = 4 * group + lane() / 2;
    const Run run(problem, warp, lane() % 2);
    slot_ = run.slot;
    fetches_ = lane() < 8 && run.exists;
    first_line_ = lines(run.first_output) + run.part * lines(weights().rows);
    first_stage_ = ptx::shared_address(memory.at<uint8_t>(
        problem.ring + (2 * (warp - problem.first_warp) + lane() % 2) * problem.half_pitch));
    ptx::prefetch_tensor_map(problem.map);
  }

  __device__ __forceinline__ void run() {
    const bool up = params_.kind == Params::Kind::up;
    const bool routed = &problem_ == params_.problems && (group_ == 0 || bytes_of(fetches_) > 0);
    int guess = kUnknown, id = 0, choice = lane();
    if (routed && up && params_.logits) {
#pragma unroll 1
      for (bool guessing = params_.guesses != nullptr;; guessing = false) {
        id = choose_ids(params_, guessing ? params_.guesses : params_.logits, [&] {
          if (guessing) return;
          done_with_guesses();
          gpu::grid_dependency_wait();
        });
        if (!guessing) break;
        fill_ring(guess = id);
      }
      if (group_ == 0) publish_ids(params_, id);
      choice = match(guess, id, params_.experts.top_k);
      id = __shfl_sync(gpu::kAllLanes, id, choice);
    } else {
      if (up) done_with_guesses();
      if (up && routed) gpu::grid_dependency_wait();
      if (routed) id = await_ids(params_);
    }
    if (group_ == 0) announce(id, choice);
    const bool kept = __shfl_sync(gpu::kAllLanes, guess != kUnknown && guess == id, slot_);
    if (routed && params_.guesses) memory_.guessed(group_).wait_or_trap(0);
    stream(line_of(id), fetches_ && !kept);
  }

 private:
  __device__ const Weights& weights() const { return problem_.gemm.weights; }
  // The lines on the map that so many rows take.
  __device__ int lines(int rows) const {
    return is_four_bit(weights().format) ? ceil_div(rows, Atom::kRows) : rows;
  }
  __device__ int bytes_of(bool fetching) const {
    return __popc(__ballot_sync(gpu::kAllLanes, fetching)) * problem_.half_bytes;
  }

  // Lane i has the id of slot i.
  __device__ int line_of(int id) const {
    const int expert = nearest_expert(problem_, __shfl_sync(gpu::kAllLanes, id, slot_));
    return first_line_ + expert * weights().parts * lines(weights().rows);
  }

  __device__ static void done_with_guesses() {
    ptx::named_barrier_arrive<32 * (kGroups + 1)>(GemvBarrier::guesses_read);
  }

  __device__ void announce(int id, int choice) const {
    if (lane() < kMaxChoices) {
      memory_.header().ids[lane()] = id;
      memory_.header().choices[lane()] = choice;
    }
    memory_.chosen().arrive_as_warp(lane());
  }

  __device__ void fetch(int line, int k_tile, int stage, Barrier& full) const {
    ptx::tma_load_3d(first_stage_ + stage * problem_.stage_bytes, problem_.map, 0, line,
                     k_tile * problem_.blocks, ptx::shared_address(&full), ptx::kEvictFirst);
  }

  __device__ __forceinline__ void fill_ring(int id) const {
    const int line = line_of(id), bytes = bytes_of(fetches_);
    if (lane() == 0) memory_.guessed(group_).arrive_expecting(bytes * problem_.stages);
#pragma unroll 1
    for (int stage = 0; stage < problem_.stages; ++stage) {
      if (fetches_) fetch(line, stage, stage, memory_.guessed(group_));
      __syncwarp();
    }
  }

  // In the ring's first lap, only the lanes that `lack` their weights fetch.
  __device__ __forceinline__ void stream(int line, bool lacks) const {
    if (bytes_of(fetches_) == 0) return;
    RingCursor cursor;
#pragma unroll 1
    for (int k_tile = 0; k_tile < problem_.k_tiles; ++k_tile, cursor.advance(problem_.stages)) {
      if (k_tile >= problem_.stages) {
        lacks = fetches_;
        await_release(memory_.empty(group_, cursor.stage), cursor.parity ^ 1);
      } else if (k_tile >= problem_.early_stages && memory_.progress() != Progress::staged) {
        memory_.full(group_, k_tile - problem_.early_stages).wait_or_trap(0);
      }
      Barrier& full = memory_.full(group_, cursor.stage);
      const int bytes = bytes_of(lacks);
      if (lane() == 0) full.arrive_expecting(bytes);
      if (lacks) fetch(line, k_tile, cursor.stage, full);
    }
  }

  const Params& params_;
  const Problem& problem_;
  SharedMemory memory_;
  int group_;
  int slot_, first_line_;  // of this lane's half
  bool fetches_;
  uint32_t first_stage_;
};

}  // namespace expertly::hopper::gemv
