// The ring of shared-memory stages between the warpgroup that loads and those that multiply.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "backends/cuda/plans.h"
#include "backends/cuda/ptx.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

constexpr int kGroupThreads = 128;
constexpr int kStepsInBlock = kBlockBytes / 32;
constexpr int kStagedTokens = 64;

// The L2 policies that createpolicy would make.
constexpr uint64_t kEvictNormally = 0x1000000000000000;
constexpr uint64_t kEvictFirst = 0x12F0000000000000;

// Where a multiplying thread stands in its tile.
struct Seat {
  int group, warp, lane;
};

// The shuffle makes a value a plain uniform register, which the compiler then does not derive again.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(gpu::kAllLanes, value, 0);
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

class Barrier {
 public:
  __device__ void init(int arrivals) { cuda::ptx::mbarrier_init(&word_, arrivals); }

  __device__ void arrive_as_warp(int lane) {
    __syncwarp();
    if (lane == 0) cuda::ptx::mbarrier_arrive(&word_);
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(gpu::shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() { cuda::ptx::cp_async_mbarrier_arrive_noinc(&word_); }

  __device__ void wait(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&word_, parity)) {
    }
  }

  // An error is better than a hung GPU. The loader waits so for every stage to come back, which bounds the
  // other warpgroups' waits too; a trap of their own would make ptxas ignore their register budget.
  __device__ void wait_or_trap(uint32_t parity) {
    for (uint32_t tries = 0; !cuda::ptx::mbarrier_try_wait_parity(&word_, parity);) {
      if (++tries == 1U << 26) __trap();
    }
  }

 private:
  uint64_t word_;
};

// A place in the ring. It carries on from tile to tile, so the ring never drains.
struct Turn {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

template <int kStages>
struct Cursor : Turn {
  __device__ void advance() { Turn::advance(kStages); }
};

// One product, as the kernels take it.
struct GemmParams {
  CUtensorMap map;
  CUtensorMap token_map;
  gpu::Gemm gemm;
  gpu::Schedule schedule;
  int blocks;  // along the columns
  int steps;   // stages for one tile
  uint64_t cache_policy;
  bool maps_tokens = false;  // they need no gathering, so TMA fetches them too
  bool fits_in_cache;        // so weights that the ring has no room for may wait in L2
};

constexpr int block_token_bytes(const TileShape& shape) { return shape.tokens * kBlockBytes; }
constexpr int block_weight_bytes(Format format, const TileShape& shape) {
  return is_four_bit(format)
             ? shape.rows / Atom::kRows * block_cols(format) / Atom::kCols * Atom::bytes(format)
             : shape.rows * kBlockBytes;
}
constexpr int block_bytes(Format format, Form form) {
  return block_token_bytes(tile_shape(format, form)) + block_weight_bytes(format, tile_shape(format, form));
}

// A thread block's shared memory and its division of labour. It is cut for one format and form, and its
// stages also hold BF16 tiles, up to the medium form.
template <Format kFormat, Form kForm>
struct Ring {
  static constexpr TileShape kShape = tile_shape(kFormat, kForm);
  static constexpr int kGroups = kShape.groups;
  static constexpr int kStages = kShape.stages;
  static constexpr int kResidents = kShape.residents;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kStageBytes = round_up(
      max(kShape.blocks * block_bytes(kFormat, kForm), block_bytes(Format::bf16, min(kForm, Form::medium))),
      1024);
  static constexpr bool kStaged = kForm != Form::streaming;
  static constexpr bool kWide = kShape.rows > 64 * kGroups;

  // Where registers are short, the loader hands some of its own to the others.
  static constexpr bool kMovesRegisters = kThreads * kResidents != 512;
  static constexpr int kLoaderRegisters = kWide ? 40 : kResidents > 1 ? 48 : 72;
  static constexpr int kMultiplierRegisters =
      (512 / kResidents / (kGroups + 1) / 8 * 8 * (kGroups + 1) - kLoaderRegisters) / kGroups;

  uint8_t stages[kStages][kStageBytes];                        // tokens, then weights
  bf16 outputs[kGroups][kStaged ? kStagedTokens : 1][64 + 8];  // padded to spread over the banks
  alignas(16) float token_scales[kStages][kShape.blocks][takes_fp8_tokens(kFormat) ? kShape.tokens : 2];
  alignas(16) float2 weight_scales[kStages][kShape.blocks][kGroups];  // gate and up, or the same scale twice
  Barrier full[kStages], empty[kStages];

  // All threads call it, and then meet.
  __device__ void init() {
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(kGroupThreads + 1);
        empty[stage].init(4 * kGroups);
      }
      cuda::ptx::fence_proxy_async();
    }
    // These stay for the formats that have no block scales.
    if (is_fp8(kFormat) && threadIdx.x < sizeof weight_scales / sizeof(float2))
      weight_scales[0][0][threadIdx.x] = {1, 1};
  }

  // A multiplying warp has read all that it needs of a stage.
  __device__ void release(int stage, int lane) { empty[stage].arrive_as_warp(lane); }
};

// Tiles of one format and form, in a ring.
template <Format kWeightFormat, Form kForm, class Host = Ring<kWeightFormat, kForm>>
struct Config {
  using Shared = Host;
  static constexpr Format kFormat = kWeightFormat;
  static constexpr TileShape kShape = tile_shape(kFormat, kForm);
  static constexpr int kGroups = kShape.groups;
  static constexpr int kRows = kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kTokenStep = kShape.token_step;
  static constexpr int kBlocks = min(kShape.blocks, Host::kStageBytes / block_bytes(kFormat, kForm));
  static constexpr int kStages = Host::kStages;
  static constexpr int kTokenBytes = kBlocks * block_token_bytes(kShape);
  static constexpr int kWeightBytes = kBlocks * block_weight_bytes(kFormat, kShape);
  static constexpr bool kFp8Tokens = takes_fp8_tokens(kFormat);
  static constexpr bool kFourBit = is_four_bit(kFormat);
  static constexpr bool kWide = kRows > 64 * kGroups;
  static_assert(kGroups == Host::kGroups && kBlocks > 0);

  __device__ static const uint8_t* tokens(const Shared& shared, int stage) { return shared.stages[stage]; }
  __device__ static const uint8_t* weights(const Shared& shared, int stage) {
    return shared.stages[stage] + kTokenBytes;
  }

  // Token scales are ordered so that one 16-byte read gives a thread those of its next four columns.
  __device__ static constexpr int scale_place(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }

  // Gate and up rows come in pairs, so a gated tile covers half as many outputs.
  EX_HD static int outputs(const gpu::Gemm& gemm) { return gemm.weights.parts > 1 ? kRows / 2 : kRows; }
  __device__ static int first_output(const gpu::Gemm& gemm, const gpu::Tile& tile) {
    return tile.row_tile * outputs(gemm);
  }
};

}  // namespace expertly::hopper
