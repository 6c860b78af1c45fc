// The loader's side: it claims tasks, waits for what they need, and fetches their operands. It does all of
// the kernel's waiting for other blocks and ranks, and every wait is bounded.
#pragma once

#include "backends/mega/exchange.cuh"
#include "backends/mega/params.cuh"

namespace expertly::mega {

__device__ __forceinline__ bool is_met(const int* counters, Need need) {
  if (need.count == 0) return true;
  int count;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(count) : "l"(counters + need.signal) : "memory");
  return count >= need.count;
}

__device__ __forceinline__ void await_need(const LayerParams& params, Need need) {
  for (uint32_t tries = 0; !is_met(params.counters, need);) {
    if (++tries == params.most_polls) __trap();
  }
}

// One warp's work. The queue's counter also carries the launch's turn.
template <class L>
class Claimer {
 public:
  __device__ explicit Claimer(const LayerParams& params) : params_(params) {}

  // Only the queue may be touched before the kernel's predecessors have finished: `started` says that they
  // have.
  __device__ __forceinline__ void claim(typename L::Memory::Claim& claim, bool started) {
    const TaskList& tasks = params_.tasks;
    const int ticket = hopper::uniform(gpu::WarpTeam::rank() == 0 ? atomicAdd(params_.counters, 1) : 0);
    const int number = ticket % kTurn;
    const auto located = [&](int signal) {
      return params_.layout.turn(ticket / kTurn) + signal * CounterLayout::kApart;
    };
    const auto located_need = [&](Need need) { return Need{located(need.signal), need.count}; };
    if (number >= tasks.first_routed() && token_tiles_ < 0) {
      gpu::grid_dependency_wait();
      started = true;
      await_need(params_, located_need(tasks.token_tiles_known()));
      token_tiles_ = params_.products[product_of(Phase::up)].schedule.token_tiles();
    }

    const auto [phase, index] = tasks.place_of(number, token_tiles_);
    gpu::Tile tile{.row_tile = index};
    if (product_of(phase) >= 0) {
      const gpu::Schedule& schedule = params_.products[product_of(phase)].schedule;
      tile = schedule.tile(index, schedule.band_of(index));
    } else if (phase == Phase::pull) {
      tile = params_.products[product_of(Phase::up)].schedule.first_tile_of(index / kPulls);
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
__device__ __forceinline__ void load_tasks(const LayerParams& params, typename L::Memory& memory,
                                           hopper::Loader<typename L::Shared>& loader) {
  Claimer<L> claimer(params);
  for (int turn = 0, started = 0;; turn ^= 1, started = 1) {
    auto& claim = memory.claims[turn];
    if (loader.first_warp()) claimer.claim(claim, started);
    loader.meet();
    const auto phase = static_cast<Phase>(hopper::uniform(claim.task.phase));
    const bool ready = hopper::uniform(started && claim.ready);
    const auto announce = [&](int stage) { memory.tasks[stage] = claim.task; };
    const auto await_inputs = [&] {
      gpu::grid_dependency_wait();
      launch_dependents(params);
      if (loader.first_warp()) await_need(params, claim.need);
      loader.meet();
    };
    if (phase == Phase::done) return loader.finish(announce);
    if (product_of(phase) < 0) {
      if (!ready) await_inputs();
      if (is_meeting(phase) && loader.first_warp()) meet_peers(params.exchange);
      loader.pass(announce);
      continue;
    }
    const hopper::GemmParams& product = params.products[product_of(phase)];
    L::with_config(product.gemm, [&]<class C> {
      loader.template load<C>(product, claim.task.tile, ready, announce, await_inputs);
    });
  }
}

}  // namespace expertly::mega
