// The ring of stages, and the tiles that pass through it.
#pragma once

#include "backends/hopper/chain.cuh"
#include "backends/hopper/narrow/params.h"

namespace expertly::hopper::narrow {

// The first warpgroup's warps. The consumers follow it.
constexpr int kWeightWarp = 0;
constexpr int kTokenWarps = 2;  // the next ones

// The layout of a stage, as multiply.cuh takes it. Each run of 8 tokens has its blocks together.
template <Format kWeightFormat, bool kDeep, Outputs kStored, bool kTransposes = false>
struct Config {
  using OfShared = Config;  // the layout of the shared expert's stages
  static constexpr Format kFormat = kWeightFormat;
  static constexpr Outputs kOutputs = kStored;
  static constexpr bool kTransposed = kTransposes;
  static constexpr int kGroups = kTransposed ? kTransposedGroups : max_groups(kFormat);
  static constexpr int kThreads = (1 + kGroups) * kGroupThreads;
  static constexpr int kTokens = max_tokens(kDeep);
  static constexpr int kBlocks = stage_blocks(kDeep);
  static constexpr int kTokenPitch = 8 * kBlockBytes;
  static constexpr int kRunPitch = kBlocks * kTokenPitch;
  static constexpr int kWeightPitch = unit_bytes(kFormat);
  static constexpr int kUnitBytes = kBlocks * kWeightPitch;
  static constexpr bool kFp8Tokens = takes_fp8_tokens(kFormat);
  static constexpr bool kFourBit = is_four_bit(kFormat);

  struct Scales {
    float of_tokens[kBlocks][kTokens];
    float2 of_weights[kBlocks][kGroups];  // gate and up, or the same scale twice
  };
  static_assert(sizeof(Scales) <= kScalesBytes);
};

// Deep stages for the routed experts, and shallow ones for the shared expert, which has more tokens. Both
// kinds have the same room for tokens.
template <Format kFormat, Outputs kOutputs>
struct MixedConfig : Config<kFormat, true, kOutputs> {
  using OfShared = Config<kFormat, false, kOutputs>;
};

// Some tokens of one expert, by a unit for each of the first `units` warpgroups.
struct Tile {
  const Problem& problem;
  int expert, tokens;
  int first_unit, units;
  bool rereads;  // another tile has the same weights
};

// Calls body<Layout>() with the layout of the tile's stages.
template <class C, class Body>
__device__ __forceinline__ void with_layout(const Tile& tile, const Body& body) {
  if constexpr (C::OfShared::kBlocks != C::kBlocks) {
    if (!tile.problem.deep) [[unlikely]]
      return body.template operator()<typename C::OfShared>();
  }
  body.template operator()<C>();
}

__device__ __forceinline__ int lane() { return gpu::opaque_lane(); }

template <class C>
struct Ring : SharedBytes {
  // A stage is filled by TMA, and by each thread that uses cp.async.
  static constexpr int kFillers = 1 + 32 * kTokenWarps + (is_fp8(C::kFormat) ? 32 : 0);

  const RingShape& shape;

  __device__ Barrier& full(int stage) const { return at<Barrier>(0)[stage]; }
  __device__ Barrier& empty(int stage) const { return at<Barrier>(0)[kMaxStages + stage]; }
  __device__ volatile int& woken() const { return *at<int>(kWokenAt); }  // the kernels before have finished
  __device__ uint8_t* tokens(int stage) const { return at<uint8_t>(kRingAt + stage * shape.stage_bytes); }
  __device__ uint8_t* weights(int stage) const { return tokens(stage) + shape.weights_at; }
  __device__ C::Scales& scales(int stage) const {
    return *reinterpret_cast<C::Scales*>(tokens(stage) + shape.scales_at);
  }

  // A warp sets its barriers up one after another, so eight warps share them. The block must then sync.
  __device__ __forceinline__ void set_up(int warp) const {
    if (const int stage = 4 * lane() + warp % 4; warp < 8 && stage < shape.stages)
      (warp < 4 ? full(stage) : empty(stage)).init(warp < 4 ? kFillers : 4 * shape.units);
    woken() = false;
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

}  // namespace expertly::hopper::narrow
