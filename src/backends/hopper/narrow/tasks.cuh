// The experts' work as one numbered list of tasks. Those of the first GEMM come first, and need no others.
//
// Every block counts the pairs for itself, which is quicker than a launch that sorts them.
#pragma once

#include <cuda_fp16.h>

#include "backends/hopper/head_start.cuh"
#include "backends/hopper/narrow/ring.cuh"

namespace expertly::hopper::narrow {

// The ids of the kernel's named barriers.
enum class LayerBarrier : uint8_t { listed = 1 };

template <class C>
class TaskList {
 public:
  __device__ TaskList(const LayerParams& params, SharedBytes memory)
      : params_(params), memory_(memory), token_tiles_(params.guessed_experts) {}

  // The whole block calls these two in turn, and syncs after each.
  __device__ __forceinline__ void clear() const {
#pragma unroll 1
    for (int e = gpu::BlockTeam::rank(); e < params_.experts; e += C::kThreads) {
      counts()[e] = 0;
      token_tiles()[e] = {static_cast<uint16_t>(e), 0};
    }
#pragma unroll 1
    for (int pair = params_.pairs + gpu::BlockTeam::rank(); pair < round_up(params_.pairs, kScannedPairs);
         pair += C::kThreads)
      ids()[pair] = -1;
  }

  __device__ __forceinline__ void count_pairs() const {
    constexpr int kLoads = ceil_div(2048, C::kThreads);  // in flight at once
    // A warp issues one prefetch at a time, so they share them out. The first two have pairs to count.
    const int helpers = C::kThreads / 32 - 2, helper = (C::kThreads - 1 - gpu::BlockTeam::rank()) / 32;
    const int started = lane() * helpers + helper;
    const bool starts = helper < helpers && started < ::min(params_.pairs, kHeadStartPairs);
    const int needed = starts ? ptx::load_past_l1(params_.ids + started) : -1;
#pragma unroll 1
    for (int first = 0; first < params_.pairs; first += kLoads * C::kThreads) {
      const auto pair_of = [&](int i) { return first + i * C::kThreads + gpu::BlockTeam::rank(); };
      int loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        loaded[i] = pair_of(i) < params_.pairs ? ptx::load_past_l1(params_.ids + pair_of(i)) : -1;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const bool counts_in = static_cast<uint32_t>(loaded[i]) < params_.experts;
        if (pair_of(i) < params_.pairs) ids()[pair_of(i)] = static_cast<int16_t>(counts_in ? loaded[i] : -1);
        if (counts_in) atomicAdd(counts() + loaded[i], 1);
      }
    }
    prefetch(params_.head_start, needed);
  }

  // By the consumers. A guessed expert's first tile keeps its place, even if it is empty.
  __device__ __forceinline__ void list_token_tiles(int warp) const {
    const int guessed = params_.guessed_experts;
    const auto tiles_of = [&](int e) {
      const int tokens = e < params_.experts ? counts()[e] - (e < guessed ? kTokens : 0) : 0;
      return ceil_div<uint32_t>(::max(tokens, 0), kTokens);
    };
#pragma unroll 1
    for (int first = 32 * warp - kGroupThreads; first < params_.experts; first += kListers) {
      const int expert = first + lane();
      uint32_t all = 0, earlier = 0;
#pragma unroll 4
      for (int e = lane(); e < params_.experts; e += 32) {
        all += tiles_of(e);
        earlier += e < expert ? tiles_of(e) : 0;
      }
      const auto tiles = static_cast<int>(tiles_of(expert));
      TokenTile* own = token_tiles() + guessed + __reduce_add_sync(gpu::kAllLanes, earlier) +
                       gpu::sum_of_earlier_lanes(tiles);
      all = __reduce_add_sync(gpu::kAllLanes, all);
      if (expert == 0) task_ring().token_tiles = guessed + static_cast<int>(all);
#pragma unroll 1
      for (int i = 0; i < tiles; ++i)
        own[i] = {static_cast<uint16_t>(expert), static_cast<uint16_t>((i + (expert < guessed)) * kTokens)};
      __syncwarp();
    }
    ptx::named_barrier_arrive<kListers + 32>(LayerBarrier::listed);
  }

  // The weight warp calls the next four. Before this one, it can describe only the guessed tasks.
  __device__ __forceinline__ void await_token_tiles() {
    ptx::named_barrier_sync<kListers + 32>(LayerBarrier::listed);
    token_tiles_ = uniform(task_ring().token_tiles);
  }

  // The tasks that others wait for come first.
  __device__ int first_gemm_tasks() const { return tasks_of(kSharedUp) + tasks_of(kUp); }

  // Fills in a task's weights, and says whether the list has one.
  __device__ __forceinline__ bool describe(int number, Task& task) const {
    int phase = 0;
#pragma unroll
    for (int i = 0; i < kPhases; ++i) {
      const bool later = phase == i && number >= tasks_of(i);
      number -= later ? tasks_of(i) : 0;
      phase += later;
    }
    task.tokens = 0;
    if (phase == kPhases) return false;
    const int index = static_cast<int>(static_cast<uint32_t>(number) / params_.row_tiles[phase]);
    const bool shared = is_shared(phase);
    const TokenTile tile =
        shared ? TokenTile{0, static_cast<uint16_t>(index * kSharedTokens)} : token_tiles()[index];
    const int first_unit = (number - index * params_.row_tiles[phase]) * params_.task_units[phase];
    task.phase = phase;
    task.expert = tile.expert;
    task.skipped = tile.skipped;
    task.first_unit = first_unit;
    task.units = ::min(params_.problems[phase].units - first_unit, params_.task_units[phase]);
    task.token_tile = index + (shared ? 0 : params_.shared_token_tiles);
    task.rereads = shared && params_.shared_token_tiles > 1;
    return true;
  }

  // Fills in how many tokens it has, and says whether there are any.
  __device__ __forceinline__ bool count_tokens(Task& task) const {
    const int tokens =
        is_shared(task.phase) ? params_.problems[kSharedUp].gemm.tokens : counts()[task.expert];
    const int most = is_shared(task.phase) ? kSharedTokens : kTokens;
    task.tokens = ::min(tokens - task.skipped, most);
    task.rereads = tokens > most;
    return uniform(tokens) > 0;
  }

  // By a warp. An expert's tokens are in the same order in every block, so all make the same tiles.
  __device__ __forceinline__ void find_rows(Task& task) const {
    const int expert = task.expert, tokens = task.tokens;
    if (!is_shared(task.phase)) {
#pragma unroll 1
      for (int first = 0, found = -task.skipped; found < tokens; first += kScannedPairs) {
        uint32_t matches = own_matches(first, expert);
        uint32_t token = found + gpu::sum_of_earlier_lanes(__popc(matches));
        found += __reduce_add_sync(gpu::kAllLanes, __popc(matches));
#pragma unroll 1
        for (; matches != 0; matches &= matches - 1, ++token) {
          const uint32_t bit = __ffs(static_cast<int>(matches)) - 1, word = bit % 16;
          if (token < tokens)
            task.y_rows[token] =
                static_cast<uint16_t>(first + word / 4 * 256 + 8 * lane() + word % 4 * 2 + bit / 16);
        }
      }
      __syncwarp();
    }
#pragma unroll
    for (int token = lane(); token < kSharedTokens; token += 32) {
      const int row = is_shared(task.phase) ? task.skipped + token : task.y_rows[token];
      task.y_rows[token] = static_cast<uint16_t>(row);
      task.x_rows[token] =
          static_cast<uint16_t>(task.phase == kUp ? small_quotient(row, params_.pairs_per_row) : row);
    }
  }

 private:
  static constexpr int kTokens = C::kTokens;  // of a tile, at most
  static constexpr int kSharedTokens = C::OfShared::kTokens;
  static constexpr int kListers = C::kGroups * kGroupThreads;

  // A lane compares 16 words of two ids. Bits i and 16 + i are for word i.
  __device__ __forceinline__ uint32_t own_matches(int first_pair, int expert) const {
    // As halves, two ids take one comparison, and -1 is NaN.
    const auto wanted = bits_as<__half2_raw>(0x00010001U * expert);
    uint32_t matches = 0;
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const uint4 words = reinterpret_cast<const uint4*>(ids() + first_pair)[32 * run + lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        matches |= __heq2_mask(bits_as<__half2_raw>((&words.x)[i]), wanted) & 0x00010001U << (4 * run + i);
    }
    return matches;
  }

  __device__ int tasks_of(int phase) const {
    return params_.row_tiles[phase] * (is_shared(phase) ? params_.shared_token_tiles : token_tiles_);
  }

  __device__ TaskRing& task_ring() const { return *memory_.at<TaskRing>(kTasksAt); }
  __device__ static constexpr bool is_shared(int phase) { return phase % 2 == 0; }
  __device__ int* counts() const { return memory_.at<int>(params_.counts_at); }
  __device__ TokenTile* token_tiles() const { return memory_.at<TokenTile>(params_.token_tiles_at); }
  __device__ int16_t* ids() const { return memory_.at<int16_t>(params_.ids_at); }

  const LayerParams& params_;
  SharedBytes memory_;
  int token_tiles_;  // routed ones; only the weight warp knows
};

}  // namespace expertly::hopper::narrow
