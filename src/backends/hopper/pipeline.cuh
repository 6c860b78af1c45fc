// The ring of shared-memory stages between the warpgroup that loads and those that multiply.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "backends/cuda/gpu_backend.h"
#include "backends/cuda/ptx.cuh"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

constexpr int kGroupThreads = 128;
constexpr int kStepsInBlock = kBlockBytes / 32;
constexpr int kStagedTokens = 64;

// Where a multiplying thread stands in its tile.
struct Seat {
  int group, warp, lane;
};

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
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

struct GemmParams {
  CUtensorMap map;
  gpu::Gemm gemm;
  gpu::Schedule schedule;
  int blocks;  // along the columns
  int steps;   // stages for one tile
  uint64_t cache_policy;
};

template <Format kWeightFormat, Form kForm>
struct Config {
  static constexpr Format kFormat = kWeightFormat;
  static constexpr TileShape kShape = tile_shape(kFormat, kForm);
  static constexpr int kGroups = kShape.groups;
  static constexpr int kRows = kShape.rows;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kTokenStep = kShape.token_step;
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kStages = kShape.stages;
  static constexpr int kResidents = kShape.residents;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;

  static constexpr bool kFp8 = is_fp8(kFormat);
  static constexpr bool kFourBit = is_four_bit(kFormat);
  static constexpr int kWeightBytes =
      kBlocks * (kFourBit ? kRows / Atom::kRows * Atom::bytes(kFormat) : kRows * kBlockBytes);

  // Where registers are short, the loader hands some of its own to the others.
  static constexpr bool kMovesRegisters = kThreads * kResidents != 512;
  static constexpr int kLoaderRegisters = kRows > 128 ? 40 : kResidents > 1 ? 48 : 72;
  static constexpr int kMultiplierRegisters =
      (512 / kResidents / (kGroups + 1) / 8 * 8 * (kGroups + 1) - kLoaderRegisters) / kGroups;

  static constexpr bool kStaged = kForm != Form::streaming;
  static constexpr bool kWide = kRows > 64 * kGroups;

  struct Shared {
    uint8_t tokens[kStages][kBlocks][kTokens][kBlockBytes];
    uint8_t weights[kStages][kWeightBytes];
    bf16 outputs[kGroups][kStaged ? kStagedTokens : 1][64 + 8];  // padded to spread over the banks
    alignas(16) float token_scales[kStages][kBlocks][kFp8 ? kTokens : 2];
    float2 weight_scales[kStages][kBlocks][kGroups];  // gate and up, or the same scale twice
    alignas(16) gpu::Tile tiles[kStages];  // with a tile's first stage; one with no tokens ends the work
    int claims[2];                         // the loader's next tile, by turns
    Barrier full[kStages], empty[kStages];
  };
  static_assert(kResidents * (sizeof(Shared) + 1024) <= 228 * 1024);

  // Token scales are ordered so that one 16-byte read gives a thread those of its next four columns.
  __device__ static constexpr int scale_place(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }

  // Gate and up rows come in pairs, so a gated tile covers half as many outputs.
  __device__ static int first_output(const gpu::Gemm& gemm, const gpu::Tile& tile) {
    return tile.row_tile * (gemm.weights.parts > 1 ? kRows / 2 : kRows);
  }
};

}  // namespace expertly::hopper
