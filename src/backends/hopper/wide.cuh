// The large FP8 tile, the one form in which tokens are the A operand. A thread then has two token scales
// for a block rather than 32, which is what lets its float32 additions keep up with the tensor cores.
// A warpgroup multiplies 64 tokens by 128 weight rows at a time, and adds the products to its sums while the
// other warpgroup multiplies.
#pragma once

#include "backends/hopper/wide_epilogue.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {

// A thread's scales in one stage, for kHalves of the tile's two halves of 128 rows.
template <int kHalves>
struct WideScales {
  float of_tokens[2];
  float2 of_weights[kHalves];  // gate and up

  template <class C>
  __device__ __forceinline__ static WideScales load(const typename C::Shared& shared, int stage, int token,
                                                    int first_half) {
    const float* own = shared.token_scales[stage][0] + scale_index(token);
    WideScales scales{{own[0], own[scale_index(8)]}};
#pragma unroll
    for (int i = 0; i < kHalves; ++i) scales.of_weights[i] = shared.weight_scales[stage][0][first_half + i];
    return scales;
  }

  // Sum i of a half takes that half's product i / 2 % 4.
  __device__ __forceinline__ void multiply(float (&products)[kHalves][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i)
      products[i / 4][i % 4] = (i / 2 % 2 ? of_weights[i / 4].y : of_weights[i / 4].x) * of_tokens[i % 2];
    ptx::pin<4 * kHalves>(products[0]);
  }
};

// A consumer warpgroup. A tile's epilogue runs beside its last product and the next tile's first two, so a
// tile needs at least two stages.
template <class C, class Memory, class Epilogue>
class WideConsumer {
 public:
  __device__ WideConsumer(const GemmParams& params, const CUtensorMap& output, Memory& shared,
                          ThreadCoords coords)
      : params_(params), shared_(shared), coords_(coords), epilogue_(params.gemm, output, shared, coords) {}

  // next_tile(cursor) waits for a tile's first stage.
  template <class NextTile>
  __device__ __forceinline__ void run(const NextTile& next_tile) {
    // Tiles of few tokens are bound by their loads, so their epilogues do not wait for the next tile's. An
    // extra turn of the loop spares a second copy of that code.
    for (int after_split = false;;) {
      const gpu::Tile tile = after_split ? gpu::Tile{} : next_tile(cursor_);
      if (!splits_rows(tile)) [[likely]] {
        multiply<2>(tile);
        continue;
      }
      epilogue_.take_second(sums_[1]);
      epilogue_.finish(sums_[1]);
      if (tile.tokens == 0 && !after_split) break;
      after_split = tile.tokens > 0;
      after_split ? multiply<1>(tile) : epilogue_.begin(tile);
    }
    ptx::tma_store_wait_read<0>();
  }

 private:
  enum class Place : uint8_t { first, middle, last };

  // Consumes all of a tile's stages.
  template <int kHalves>
  __device__ __forceinline__ void multiply(const gpu::Tile& tile) {
    cursor_.stage = uniform(cursor_.stage);  // so that the descriptors are made in uniform registers
    WideScales<kHalves> scales = load_scales<kHalves>();
    multiply_stage<Place::first>(scales, [&](int half) {
      if (kHalves == 2) half == 0 ? epilogue_.take_second(sums_[1]) : epilogue_.finish(sums_[1]);
    });
    epilogue_.begin(tile);
#pragma unroll 1
    for (int left = params_.k_tiles - 2; left > 0; --left) multiply_stage<Place::middle>(scales, [](int) {});
    multiply_stage<Place::last>(scales, [&](int half) {
      if (half == 1) epilogue_.take_first(sums_[0]);
    });
  }

  // It calls meanwhile(half) while that half's product is in flight.
  //
  // The other warpgroup's batch only just covers this one's additions, and shared memory answers slowly while
  // a batch runs. So whatever is asked of it is used a batch later.
  template <Place kPlace, int kHalves, class Meanwhile>
  __device__ __forceinline__ void multiply_stage(WideScales<kHalves>& scales, const Meanwhile& meanwhile) {
    const int stage = cursor_.stage;
    const ptx::SharedTile tokens(C::tokens(shared_, stage) + first_token<kHalves>() * kBlockBytes);
    const ptx::SharedTile weights(C::weights(shared_, stage) + 128 * first_half<kHalves>() * kBlockBytes);
    cursor_.advance();
    bool next_is_full = false;
    const auto begin_next = [&] {
      if (kPlace == Place::last) return;
      if (!next_is_full) shared_.full[cursor_.stage].wait(cursor_.parity);
      scales = load_scales<kHalves>();
    };
    float partial[64];
    float products[kHalves][4];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::wgmma_await<128>(partial, [&] {
        ptx::wgmma_start([&] {
#pragma unroll
          for (int k = 0; k < kMmasInBlock; ++k)
            ptx::Wgmma<128>::fp8(partial, tokens.at(32 * k), weights.at(128 * half * kBlockBytes + 32 * k),
                                 k > 0);
        });
        if (half == 0) scales.multiply(products);
        if (half < kHalves - 1 && kPlace != Place::last)
          next_is_full = shared_.full[cursor_.stage].has_ended(cursor_.parity);
        meanwhile(half);
        if (half == 1) begin_next();
      });
      if (half == kHalves - 1) shared_.empty[stage].arrive_if(ptx::elect_one());
      HalfSums& sums = sums_[half + 2 - kHalves];
#pragma unroll
      for (int i = 0; i < 64; ++i)
        sums[i] = fmaf(partial[i], products[half][i / 2 % 4], kPlace == Place::first ? 0 : sums[i]);
      ptx::pin<64>(sums);
    }
    // A tile of few tokens is bound by its loads, so it gives a stage back before it waits for the next.
    if (kHalves == 1) begin_next();
  }

  template <int kHalves>
  __device__ int first_token() const {
    return kHalves == 2 ? 64 * coords_.group : 0;
  }

  template <int kHalves>
  __device__ int first_half() const {
    return kHalves == 2 ? 0 : coords_.group;
  }

  template <int kHalves>
  __device__ __forceinline__ WideScales<kHalves> load_scales() const {
    const int token = first_token<kHalves>() + 16 * coords_.warp + coords_.lane / 4;
    return WideScales<kHalves>::template load<C>(shared_, cursor_.stage, token, first_half<kHalves>());
  }

  const GemmParams& params_;
  Memory& shared_;
  ThreadCoords coords_;
  Epilogue epilogue_;
  Cursor<C::kStages> cursor_;
  HalfSums sums_[2] = {};
};

}  // namespace expertly::hopper
