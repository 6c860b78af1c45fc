// The experts' work as one numbered list of tasks. A task needs only tasks with lower numbers, and thread
// blocks claim the numbers in order from one counter. So whatever a block waits for is already in the hands
// of a running block, and the kernel finishes on any number of SMs.
//
// Every block counts the pairs for itself, which is quicker than a launch that sorts them.
#pragma once

#include "backends/hopper/head_start.cuh"
#include "backends/hopper/narrow/ring.cuh"

namespace expertly::hopper::narrow {

// A token tile has at most kTokens.
template <int kTokens>
class TaskList {
 public:
  __device__ TaskList(const LayerParams& params, SharedBytes memory) : params_(params), memory_(memory) {}

  // The whole block calls these three in turn, and syncs after each.
  __device__ __forceinline__ void clear() const {
#pragma unroll 1
    for (int e = gpu::BlockTeam::rank(); e < params_.experts; e += gpu::BlockTeam::size()) counts()[e] = 0;
  }

  __device__ __forceinline__ void count_pairs() const {
    constexpr int kLoads = 2;  // in flight at once
    const int step = gpu::BlockTeam::size();
    // A warp issues one prefetch at a time, so they share them out. The first two have pairs to count.
    const int helpers = step / 32 - 2, helper = (step - 1 - gpu::BlockTeam::rank()) / 32;
    if (const int pair = lane() * helpers + helper;
        helper < helpers && pair < ::min(params_.pairs, kHeadStartPairs))
      prefetch(params_.head_start, ptx::load_past_l1(params_.ids + pair));
#pragma unroll 1
    for (int first = gpu::BlockTeam::rank(); first < round_up(params_.pairs, kScannedPairs);
         first += kLoads * step) {
      int loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[i] = ptx::load_past_l1(params_.ids + ::min(first + i * step, params_.pairs - 1));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int pair = first + i * step;
        const bool counts_in = pair < params_.pairs & loaded[i] >= 0 & loaded[i] < params_.experts;
        if (pair < round_up(params_.pairs, kScannedPairs))
          ids()[pair] = static_cast<int16_t>(counts_in ? loaded[i] : -1);
        if (counts_in) atomicAdd(counts() + loaded[i], 1);
      }
    }
  }

  __device__ __forceinline__ void list_token_tiles() {
    const auto tiles_of = [&](int e) {
      return e < params_.experts ? ceil_div<uint32_t>(counts()[e], kTokens) : 0;
    };
#pragma unroll 1
    for (int expert = gpu::BlockTeam::rank(); expert < round_up(params_.experts, 32);
         expert += gpu::BlockTeam::size()) {
      uint32_t all = 0, earlier = 0;
#pragma unroll 4
      for (int e = lane(); e < params_.experts; e += 32) {
        all += tiles_of(e);
        earlier += e < expert ? tiles_of(e) : 0;
      }
      const auto tiles = static_cast<int>(tiles_of(expert));
      TokenTile* own =
          token_tiles() + __reduce_add_sync(gpu::kAllLanes, earlier) + gpu::sum_of_earlier_lanes(tiles);
      token_tiles_ = static_cast<int>(__reduce_add_sync(gpu::kAllLanes, all));
#pragma unroll 1
      for (int i = 0; i < tiles; ++i)
        own[i] = {static_cast<uint16_t>(expert), static_cast<uint16_t>(i * kTokens)};
    }
  }

  // By the block's first warp. It fills in all of a task but its rows.
  __device__ __forceinline__ void describe(int number, Task& task) const {
    int phase = 0;
#pragma unroll
    for (int i = 0; i < kPhases; ++i) {
      const int count = params_.row_tiles[i] * (is_shared(i) ? params_.shared_token_tiles : token_tiles_);
      const bool later = phase == i && number >= count;
      number -= later ? count : 0;
      phase += later;
    }
    task.tokens = 0;
    if (phase == kPhases) return;
    const int index = static_cast<int>(static_cast<uint32_t>(number) / params_.row_tiles[phase]);
    const bool shared = is_shared(phase);
    const TokenTile tile =
        shared ? TokenTile{0, static_cast<uint16_t>(index * kTokens)} : token_tiles()[index];
    const int tokens = shared ? params_.problems[kSharedUp].gemm.tokens : counts()[tile.expert];
    const int first_unit = (number - index * params_.row_tiles[phase]) * params_.task_units[phase];
    task.phase = phase;
    task.expert = tile.expert;
    task.skipped = tile.skipped;
    task.tokens = ::min(tokens - tile.skipped, kTokens);
    task.first_unit = first_unit;
    task.units = ::min(params_.problems[phase].units - first_unit, params_.task_units[phase]);
    task.token_tile = index + (shared ? 0 : params_.shared_token_tiles);
    task.rereads = tokens > kTokens;
  }

  // By a warp. An expert's tokens are in the order of their pairs, so all blocks make the same tiles.
  __device__ __forceinline__ void find_rows(Task& task) const {
    const int expert = task.expert, tokens = task.tokens;
    if (!is_shared(task.phase)) {
#pragma unroll 1
      for (int first = 0, found = -task.skipped; found < tokens; first += kScannedPairs) {
        bool matches[kScannedPairs / 32];
#pragma unroll
        for (int i = 0; i < kScannedPairs / 32; ++i) matches[i] = ids()[first + 32 * i + lane()] == expert;
#pragma unroll
        for (int i = 0; i < kScannedPairs / 32; ++i) {
          const uint32_t lanes = __ballot_sync(gpu::kAllLanes, matches[i]);
          const uint32_t token = found + __popc(lanes & cuda::ptx::get_sreg_lanemask_lt());
          if (matches[i] & token < tokens)
            task.y_rows[token] = static_cast<uint16_t>(first + 32 * i + lane());
          found += __popc(lanes);
        }
      }
      __syncwarp();
    }
#pragma unroll
    for (int token = lane(); token < kTokens; token += 32) {
      const int row = is_shared(task.phase) ? task.skipped + token : task.y_rows[token];
      task.y_rows[token] = static_cast<uint16_t>(row);
      task.x_rows[token] =
          static_cast<uint16_t>(task.phase == kUp ? small_quotient(row, params_.pairs_per_row) : row);
    }
  }

 private:
  __device__ static constexpr bool is_shared(int phase) { return phase % 2 == 0; }
  __device__ int* counts() const { return memory_.at<int>(params_.counts_at); }
  __device__ TokenTile* token_tiles() const { return memory_.at<TokenTile>(params_.token_tiles_at); }
  __device__ int16_t* ids() const { return memory_.at<int16_t>(params_.ids_at); }

  const LayerParams& params_;
  SharedBytes memory_;
  int token_tiles_ = 0;  // routed ones; only the first warps know
};

}  // namespace expertly::hopper::narrow
