// The large tile of BF16 and four-bit weights. TMA stores its outputs beside the next tile's products.
//
// Shared memory has room for all of a gated tile's outputs, but for only half of a plain one's. The other
// half waits in registers, and follows between two stages of the next tile, while the other warpgroup
// multiplies. The activation function runs at the tile's end, since deferring it saves no time.
#pragma once

#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/multiply.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper {

constexpr int kLargeBoxOutputs = 8192;  // in a warpgroup's TMA box
constexpr int large_box_tokens(bool gated) { return kLargeBoxOutputs / output_box_columns(gated); }

// What the epilogue adds to the block's shared memory.
template <class Base>
struct LargeMemory : Base {
  alignas(1024) bf16 boxes[Base::kGroups][kLargeBoxOutputs];
};

// A consumer warpgroup.
template <class C, class Memory, bool kGated>
class LargeConsumer {
 public:
  __device__ LargeConsumer(const GemmParams& params, const CUtensorMap& output, Memory& shared,
                           ThreadCoords coords)
      : params_(params), output_(output), shared_(shared), coords_(coords) {}

  // next_tile(cursor) waits for a tile's first stage.
  template <class NextTile>
  __device__ __forceinline__ void run(const NextTile& next_tile) {
    for (Cursor<C::kStages> cursor;;) {
      const gpu::Tile tile = next_tile(cursor);
      if (tile.tokens == 0) break;
      const TileOutputs<C> outputs(params_.gemm, tile, coords_, kGated);
      float sums[C::kTokens / 2] = {};
      int stages_to_hold = ::min(kStagesToHold, params_.k_tiles);
      multiply_tile<C>(params_, shared_, cursor, coords_, tile.tokens, sums, [&] {
        if (!kGated && --stages_to_hold == 0) store_held();
      });
      outputs.activate(sums);
      const auto pair = [&](int i) { return gpu::pack_bf16(sums[2 * i], sums[2 * i + 1]); };
      store({tile.expert, tile.first_token, tile.tokens, outputs.first_output()}, pair);
      if constexpr (!kGated) {
        held_at_ = {tile.expert, tile.first_token + kBoxRows, tile.tokens - kBoxRows, outputs.first_output()};
#pragma unroll
        for (int i = 0; i < kBoxPairs; ++i) held_[i] = pair(kBoxPairs + i);
      }
    }
    if (!kGated) store_held();
    ptx::tma_store_wait_read<0>();
  }

 private:
  static constexpr int kBoxRows = large_box_tokens(kGated);
  static constexpr int kBoxColumns = output_box_columns(kGated);
  static constexpr int kBoxPairs = kLargeBoxOutputs / kGroupThreads / 2;  // of a thread
  static constexpr int kStagesToHold = 3;  // by then, TMA has read the first half
  static_assert(C::kTokens == large_box_tokens(true));

  struct Place {
    int expert, first_token, tokens, first_output;
  };

  __device__ __forceinline__ void store_held() const {
    if (held_at_.tokens > 0) store(held_at_, [&](int i) { return held_[i]; });
  }

  // Stores as many of the tokens as a box holds. Its swizzle is as wide as its rows.
  template <class Pair>
  __device__ __forceinline__ void store(const Place& place, const Pair& pair) const {
    bf16* box = shared_.boxes[coords_.group];
    ptx::tma_store_wait_read<0>();
    sync();
    transpose<kBoxRows>(coords_.warp, kGated, pair, [&](uint32_t token, uint32_t run) {
      return box + token * kBoxColumns + 8 * (run ^ token % 8 * kBoxColumns / 64);
    });
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    sync();
    if (coords_.warp != 0 || !ptx::elect_one()) return;
    const int tokens = ::min(place.tokens, kBoxRows);
    ptx::tma_store_4d(output_, place.first_output, kBoxRows - tokens, place.first_token + tokens,
                      place.expert, ptx::shared_address(box));
  }

  __device__ __forceinline__ void sync() const {
    ptx::named_barrier_sync<kGroupThreads>(GemmBarrier::staging, coords_.group);
  }

  const GemmParams& params_;
  const CUtensorMap& output_;
  Memory& shared_;
  ThreadCoords coords_;
  Place held_at_{};
  uint32_t held_[kBoxPairs] = {};
};

}  // namespace expertly::hopper
