// The producer's side: it claims tasks, waits for what they need, and fetches their operands. It does all of
// the kernel's waiting for other blocks and ranks, and every wait is bounded.
#pragma once

#include "backends/mega/exchange.cuh"
#include "backends/mega/params.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::mega {

__device__ __forceinline__ bool is_met(const int* counters, Need need) {
  if (need.count == 0) return true;
  return ptx::load_acquire(counters + need.signal) >= need.count;
}

__device__ __forceinline__ void await_need(const LayerParams& params, Need need) {
  for (uint32_t tries = 0; !is_met(params.counters, need);) {
    if (++tries == params.max_polls) __trap();
  }
}

// The producer's first warp claims tasks through this. The queue's counter also says which of the two sets of
// signals this launch uses: its turn (counters.h).
template <class L>
class Claimer {
 public:
  __device__ explicit Claimer(const LayerParams& params) : params_(params) {}

  // Only the queue may be touched before the kernel's predecessors have finished: `started` says that they
  // have.
  __device__ __forceinline__ void claim(typename L::Memory::Claim& claim, bool started) {
    const TaskList& tasks = params_.tasks;
    // Draw a number.
    const int ticket = hopper::uniform(gpu::WarpTeam::rank() == 0 ? atomicAdd(params_.counters, 1) : 0);
    const int number = ticket % kTurn;
    const auto located = [&](int signal) {
      return params_.layout.turn(ticket / kTurn) + signal * CounterLayout::kApart;
    };
    const auto located_need = [&](Need need) { return Need{located(need.signal), need.count}; };
    // The numbering of the routed tasks depends on the sort's result.
    if (number >= tasks.first_routed() && token_tiles_ < 0) {
      gpu::grid_dependency_wait();
      started = true;
      await_need(params_, located_need(tasks.token_tiles_known()));
      token_tiles_ = params_.gemms[gemm_of(Phase::up)].schedule.token_tiles();
    }

    // Work out the task, what it needs, and which signal it raises.
    const auto [phase, index] = tasks.task_at(number, token_tiles_);
    gpu::Tile tile{.row_tile = index};
    if (gemm_of(phase) >= 0) {
      const gpu::Schedule& schedule = params_.gemms[gemm_of(phase)].schedule;
      tile = schedule.tile(index, schedule.band_of(index));
    } else if (phase == Phase::pull) {
      tile = params_.gemms[gemm_of(Phase::up)].schedule.first_tile_of(index / kPulls);
      tile.row_tile = index % kPulls;
    }
    const Need need = located_need(tasks.need_of(phase, tile.token_tile, token_tiles_));
    claim = {{tile, static_cast<int>(phase), located(tasks.raised_by(phase, tile.token_tile))},
             need,
             started && is_met(params_.counters, need)};
    if (phase == Phase::done) prepare_next_launch(index, ticket / kTurn ^ 1);
  }

 private:
  static constexpr int kTurn = 1 << 30;

  // Each block draws one number past the end, so the last of those is the queue's last use.
  __device__ __forceinline__ void prepare_next_launch(int past_the_end, int turn) {
    if (past_the_end == 0 && params_.lent) {
      for (int signal = gpu::WarpTeam::rank(); signal < kLentLayout.signals; signal += 32)
        params_.counters[params_.layout.turn(turn) + signal * CounterLayout::kApart] = 0;
    }
    if (past_the_end == gridDim.x - 1) *params_.counters = turn * kTurn;
  }

  const LayerParams& params_;
  int token_tiles_ = -1;
};

template <class L>
__device__ __forceinline__ void produce_tasks(const LayerParams& params, typename L::Memory& memory,
                                              hopper::Producer<typename L::Shared>& producer) {
  Claimer<L> claimer(params);
  for (int turn = 0, started = 0;; turn ^= 1, started = 1) {
    auto& claim = memory.claims[turn];
    if (producer.first_warp()) claimer.claim(claim, started);
    producer.sync();
    const auto phase = static_cast<Phase>(hopper::uniform(claim.task.phase));
    const bool ready = hopper::uniform(started && claim.ready);
    const auto announce = [&](int stage) { memory.tasks[stage] = claim.task; };
    const auto await_inputs = [&] {
      gpu::grid_dependency_wait();
      launch_dependents(params);
      if (producer.first_warp()) await_need(params, claim.need);
      producer.sync();
    };
    if (phase == Phase::done) return producer.finish(announce);
    if (gemm_of(phase) < 0) {
      if (!ready) await_inputs();
      if (is_rank_barrier(phase) && producer.first_warp()) rank_barrier(params.exchange);
      producer.announce_only(announce);
      continue;
    }
    const hopper::GemmParams& gemm_params = params.gemms[gemm_of(phase)];
    L::with_config(gemm_params.gemm, [&]<class C> {
      producer.template load<C>(gemm_params, claim.task.tile, ready, announce, await_inputs, [] {});
    });
  }
}

}  // namespace expertly::mega
