// The ring of shared-memory stages between the warpgroup that loads and those that multiply.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "backends/cuda/gpu_backend.h"
#include "backends/cuda/ptx.cuh"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

constexpr int kGroupThreads = 128;

class Barrier {
 public:
  __device__ void init(int arrivals) { cuda::ptx::mbarrier_init(&word_, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&word_); }

  __device__ void arrive_expecting(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &word_, bytes);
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
  int steps;       // stages for one tile
  bool read_once;  // most weight tiles have a single reader, and need not stay in L2
};

template <Format kWeightFormat, Form kForm>
struct Config {
  static constexpr Format kFormat = kWeightFormat;
  static constexpr TileShape kShape = tile_shape(kFormat, kForm);
  static constexpr int kGroups = kShape.groups;
  static constexpr int kPasses = kShape.passes;
  static constexpr int kRows = kShape.rows();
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

  // Large tiles pass through shared memory on their way out, this many tokens at a time.
  static constexpr bool kStaged = kForm != Form::streaming;
  static constexpr int kChunk = 64 / kPasses;

  using Sums = float[kPasses][kTokens / 2];

  struct Shared {
    uint8_t tokens[kStages][kBlocks][kTokens][kBlockBytes];
    uint8_t weights[kStages][kWeightBytes];
    bf16 outputs[kGroups][kStaged ? kChunk : 1][64 * kPasses + 8];
    float token_scales[kStages][kBlocks][kFp8 ? kTokens : 2];
    float weight_scales[kStages][kBlocks][2];  // gate and up, or the tile's two blocks of 128 rows
    Barrier full[kStages], empty[kStages];
  };
  static_assert(kResidents * (sizeof(Shared) + 1024) <= 228 * 1024);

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
  for (int index = static_cast<int>(blockIdx.x); index < tiles; index += blocks) body(schedule.tile(index));
}

}  // namespace expertly::hopper
