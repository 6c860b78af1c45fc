// The warpgroup that fills the ring. With each task's first stage, one of its threads calls announce(stage),
// which tells the multiplying warpgroups what the task is.
#pragma once

#include "backends/hopper/fetch.cuh"

namespace expertly::hopper {

template <class Shared>
class Loader {
 public:
  __device__ Loader(Shared& shared, bool first_warp) : shared_(shared), first_warp_(first_warp) {}

  __device__ bool first_warp() const { return first_warp_; }
  __device__ static void meet() { asm volatile("bar.sync 6, %0;" ::"n"(kGroupThreads) : "memory"); }

  // Weights depend on no earlier work. So unless the tokens are `ready`, weights fill the ring, and only then
  // does it wait for the tokens, in await_tokens().
  template <class C, class Announce, class Await>
  __device__ __forceinline__ void load(const GemmParams& params, const gpu::Tile& tile, bool ready,
                                       const Announce& announce, const Await& await_tokens) {
    const uint32_t start = gpu::shared_address(&shared_);
    const WeightFetch<C> weights(params, tile);
    const auto fetch_weights = [&](int step, int stage) {
      if (!first_warp_ || !elect_one()) return;
      if (step == 0) announce(stage);
      weights(start, step, stage);
    };
    const int early = ready ? 0 : ::min(Shared::kStages, params.steps);
    if (!ready) {
      auto ahead = cursor_;
#pragma unroll 1
      for (int step = 0; step < early; ++step, ahead.advance()) {
        await_empty(ahead);
        fetch_weights(step, ahead.stage);
      }
      if (C::kGroups == 1 && params.fits_in_cache && first_warp_ && elect_one()) {
#pragma unroll 1
        for (int step = early; step < params.steps; ++step) weights.into_cache(step);
      }
      await_tokens();
    }

    const TokenFetch<C> tokens(params, tile);
    const auto fill_stages = [&](const auto& fetch_scales) {
#pragma unroll 1
      for (int step = 0; step < params.steps; ++step, cursor_.advance()) {
        await_empty(cursor_);
        if (step >= early) fetch_weights(step, cursor_.stage);
        if (C::kGroups == 1 || !params.maps_tokens) {
          tokens(start, step, cursor_.stage);
        } else if (first_warp_ && elect_one()) {
          fetch_mapped_tokens<C>(params, tile, start, step, cursor_.stage);
        }
        fetch_scales(step, cursor_.stage);
        shared_.full[cursor_.stage].arrive_after_copies();
      }
    };
    if constexpr (C::kFp8Tokens) {
      const auto token_scale = ScaleFetch<C>::of_tokens(params, tile);
      const auto weight_scale = ScaleFetch<C>::of_weights(params, tile);
      fill_stages([&](int step, int stage) {
        token_scale(params, start + stage * sizeof shared_.token_scales[0], step);
        if (!C::kFourBit) weight_scale(params, start + stage * sizeof shared_.weight_scales[0], step);
      });
    } else {
      fill_stages([](int, int) {});
    }
  }

  // A task that needs no operands takes one stage.
  template <class Announce>
  __device__ __forceinline__ void pass(const Announce& announce) {
    await_empty(cursor_);
    if (first_warp_) {
      if (loader_thread() == 0) announce(cursor_.stage);
      shared_.full[cursor_.stage].arrive_as_warp(loader_thread());
    }
    shared_.full[cursor_.stage].arrive_after_copies();
    cursor_.advance();
  }

  // Waits for every stage to come back, and announces the end.
  template <class Announce>
  __device__ __forceinline__ void finish(const Announce& announce) {
    auto ahead = cursor_;
    for (int i = 0; i < Shared::kStages; ++i, ahead.advance()) await_empty(ahead);
    pass(announce);
    gpu::await_copies();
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
