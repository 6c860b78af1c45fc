// The producer warpgroup, which fills the ring. With each task's first stage, one of its threads calls
// announce(stage), which tells the consumers what the task is.
#pragma once

#include "backends/hopper/fetch.cuh"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/sync.cuh"

namespace expertly::hopper {

template <class Shared>
class Producer {
 public:
  __device__ Producer(Shared& shared, bool first_warp) : shared_(shared), first_warp_(first_warp) {}

  __device__ bool first_warp() const { return first_warp_; }
  __device__ static void sync() { ptx::named_barrier_sync<kGroupThreads>(GemmBarrier::producer); }

  // Loads all of a tile's K tiles. Weights depend on no earlier work, so unless the tokens are `ready`,
  // weights fill the ring first, and only then does it wait for the tokens, in await_tokens().
  // It calls near_end() before the last K tile.
  template <class C, class Announce, class Await, class NearEnd>
  __device__ __forceinline__ void load(const GemmParams& params, const gpu::Tile& tile, bool ready,
                                       const Announce& announce, const Await& await_tokens,
                                       const NearEnd& near_end) {
    const uint32_t start = ptx::shared_address(&shared_);
    const WeightFetch<C> weights(params, tile);
    const auto fetch_weights = [&](int k_tile, int stage) {
      if (!first_warp_ || !ptx::elect_one()) return;
      if (k_tile == 0) announce(stage);
      weights(start, k_tile, stage);
    };
    const int early = ready ? 0 : ::min(Shared::kStages, params.k_tiles);
    if (!ready) {
      auto ahead = cursor_;
#pragma unroll 1
      for (int k_tile = 0; k_tile < early; ++k_tile, ahead.advance()) {
        await_empty(ahead);
        fetch_weights(k_tile, ahead.stage);
      }
      if (C::kGroups == 1 && params.fits_in_cache && first_warp_ && ptx::elect_one()) {
#pragma unroll 1
        for (int k_tile = early; k_tile < params.k_tiles; ++k_tile) weights.into_cache(k_tile);
      }
      await_tokens();
    }

    const TokenFetch<C> tokens(params, tile);
    const auto fill_stages = [&](const auto& fetch_scales) {
#pragma unroll 1
      for (int k_tile = 0; k_tile < params.k_tiles; ++k_tile, cursor_.advance()) {
        if (k_tile == params.k_tiles - 1) near_end();
        await_empty(cursor_);
        if (k_tile >= early) fetch_weights(k_tile, cursor_.stage);
        if (C::kGroups == 1 || !params.maps_tokens) {
          tokens(start, k_tile, cursor_.stage);
        } else if (first_warp_ && ptx::elect_one()) {
          fetch_mapped_tokens<C>(params, tile, start, k_tile, cursor_.stage);
        }
        fetch_scales(k_tile, cursor_.stage);
        shared_.full[cursor_.stage].arrive_after_copies();
      }
    };
    if constexpr (C::kFp8Tokens) {
      const auto token_scale = ScaleFetch<C>::of_tokens(params, tile);
      const auto weight_scale = ScaleFetch<C>::of_weights(params, tile);
      fill_stages([&](int k_tile, int stage) {
        token_scale(params, start + stage * sizeof shared_.token_scales[0], k_tile);
        if (!C::kFourBit) weight_scale(params, start + stage * sizeof shared_.weight_scales[0], k_tile);
      });
    } else {
      fill_stages([](int, int) {});
    }
  }

  // A task that needs no operands takes one stage.
  template <class Announce>
  __device__ __forceinline__ void announce_only(const Announce& announce) {
    await_empty(cursor_);
    if (first_warp_) {
      if (producer_thread() == 0) announce(cursor_.stage);
      shared_.full[cursor_.stage].arrive_as_warp(producer_thread());
    }
    shared_.full[cursor_.stage].arrive_after_copies();
    cursor_.advance();
  }

  // Waits for every stage to come back, and announces the end.
  template <class Announce>
  __device__ __forceinline__ void finish(const Announce& announce) {
    auto ahead = cursor_;
    for (int i = 0; i < Shared::kStages; ++i, ahead.advance()) await_empty(ahead);
    announce_only(announce);
    ptx::cp_async_wait_all();
  }

 private:
  __device__ void await_empty(Cursor<Shared::kStages> at) {
    shared_.empty[at.stage].wait_or_trap(at.parity ^ 1);
  }

  Shared& shared_;
  bool first_warp_;
  Cursor<Shared::kStages> cursor_;
};

}  // namespace expertly::hopper
