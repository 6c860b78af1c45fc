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

  // A wait that long is a bug, and an error is better than a hung GPU.
  __device__ void wait(uint32_t parity) {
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

  static constexpr bool kStaged = kForm != Form::streaming;
  static constexpr bool kWide = kRows > 64 * kGroups;

  struct Shared {
    uint8_t tokens[kStages][kBlocks][kTokens][kBlockBytes];
    uint8_t weights[kStages][kWeightBytes];
    bf16 outputs[kGroups][kStaged ? kStagedTokens : 1][64 + 8];  // padded to spread over the banks
    alignas(16) float token_scales[kStages][kBlocks][kFp8 ? kTokens : 2];
    float2 weight_scales[kStages][kBlocks][kGroups];  // gate and up, or the same scale twice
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

// Calls body(tile) for this thread block's share of the tiles.
template <class Body>
__device__ __forceinline__ void for_own_tiles(const gpu::Schedule& schedule, const Body& body) {
  const int tiles = schedule.tiles();
  const int blocks = gpu::Schedule::busy_blocks(tiles, static_cast<int>(gridDim.x));
  if (blockIdx.x >= blocks) return;
  // The table is read a tile ahead, so that nobody waits for it.
  gpu::Band band = schedule.band_of(static_cast<int>(blockIdx.x));
  for (int index = static_cast<int>(blockIdx.x); index < tiles; index += blocks) {
    const gpu::Tile tile = schedule.tile(index, band);
    band = schedule.band_of(min(index + blocks, tiles - 1));
    body(tile);
  }
}

}  // namespace expertly::hopper
