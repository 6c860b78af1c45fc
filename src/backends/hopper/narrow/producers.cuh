// The warps that fill the ring. Weights depend on no earlier work, so they have a warp of their own, which
// runs ahead while the others wait for the tokens.
#pragma once

#include "backends/hopper/narrow/ring.cuh"
#include "backends/hopper/tensor_maps.h"

namespace expertly::hopper::narrow {

template <class C>
class WeightProducer {
 public:
  __device__ explicit WeightProducer(const Ring<C>& ring) : ring_(ring) {}

  // Fetches the tile's stages from `k_tile` on, as long as wanted(k_tile). Returns where it stopped.
  template <class Wanted>
  __device__ __forceinline__ int fetch(const Tile& tile, int k_tile, const Wanted& wanted) {
    const float* scales = own_scales(tile);
#pragma unroll 1
    for (; k_tile < tile.problem.k_tiles && wanted(k_tile); ++k_tile, cursor_.advance(ring_.shape.stages)) {
      await_release(ring_.empty(cursor_.stage), cursor_.parity ^ 1);
      Barrier& full = ring_.full(cursor_.stage);
      if (ptx::elect_one()) with_layout<C>(tile, [&]<class L> { load<L>(tile, k_tile, full); });
      if constexpr (is_fp8(C::kFormat)) {
        const int block =
            ::min(k_tile * C::kBlocks + lane() / (2 * C::kGroups), tile.problem.column_blocks - 1);
        if (lane() < kScales && has_block_scales(tile.problem.gemm.weights.format))
          ptx::cp_async4(ptx::shared_address(own_place(cursor_.stage)), scales + block, true);
        full.arrive_after_copies();
      }
    }
    return k_tile;
  }

  // Loads of the kernels before would wait behind a full ring of requests, so early stages go one at a time.
  // Returns false, at once, if those kernels have finished.
  __device__ __forceinline__ bool pause() const {
    for (const uint32_t start = clock(); !uniform(ring_.woken());) {
      if (uniform(static_cast<uint32_t>(clock()) - start) >= ring_.shape.pause) return true;
    }
    return false;
  }

  // Starts the ring afresh, once its first stages have landed. No other warp may have used it.
  __device__ __forceinline__ void take_back(int stages) {
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      Barrier& full = ring_.full(stage);
      full.arrive_for(kTokenWarps);  // each lane for a thread of each
      full.wait_or_trap(0);
      __syncwarp();
      if (ptx::elect_one()) full.arrive_for(Ring<C>::kFillers);  // a second phase restores the parity
    }
    cursor_ = {};
  }

  // Scales of 1 stay in place for the FP8 formats that have no block scales. The block must then sync.
  __device__ __forceinline__ void set_up(Format format) const {
    const bool wanted = is_fp8(C::kFormat) && !has_block_scales(format) && threadIdx.x < kScales;
#pragma unroll 1
    for (int stage = 0; wanted && stage < ring_.shape.stages; ++stage) *own_place(stage) = 1;
  }

  // Waits, with a limit, for the last stage to come back. That bounds the other warps' waits too.
  __device__ __forceinline__ void finish() {
    const bool lapped = cursor_.stage == 0;
    await_release(ring_.empty((lapped ? ring_.shape.stages : cursor_.stage) - 1), cursor_.parity ^ lapped);
  }

 private:
  static constexpr int kScales = 2 * C::kGroups * C::kBlocks;  // in a stage, one for each of the first lanes

  __device__ float* own_place(int stage) const { return &ring_.scales(stage).of_weights[0][0].x + lane(); }

  __device__ __forceinline__ static const float* own_scales(const Tile& tile) {
    const Weights& weights = tile.problem.gemm.weights;
    const bool gated = weights.parts > 1;
    const int unit = tile.first_unit + ::min(lane() / 2 % C::kGroups, tile.units - 1);
    const int matrix = tile.expert * weights.parts + (gated ? lane() % 2 : 0);
    const int row_block = unit * (gated ? kUnitRows / 2 : kUnitRows) / kScaleBlock;
    return weights.scales +
           (matrix * ceil_div(weights.rows, kScaleBlock) + row_block) * tile.problem.column_blocks;
  }

  // By one thread.
  template <class L>
  __device__ __forceinline__ void load(const Tile& tile, int k_tile, Barrier& full) const {
    constexpr int kBoxes = L::kFourBit ? 1 : L::kBlocks;  // of a unit
    const int parts = tile.problem.gemm.weights.parts;
    const bool by_strips = L::kFourBit || parts > 1;
    const uint32_t to = ptx::shared_address(ring_.weights(cursor_.stage));
    full.arrive_expecting(tile.units * L::kUnitBytes);
#pragma unroll
    for (int i = 0; i < L::kGroups * kBoxes; ++i) {
      if (i > 0 && i / kBoxes >= tile.units) break;
      const int row = (tile.first_unit + i / kBoxes) * kUnitRows;
      const int column = (k_tile * L::kBlocks + i % kBoxes) * mapped_block_size(L::kFormat);
      ptx::tma_load_5d(to + i * (L::kUnitBytes / kBoxes), tile.problem.map, column, by_strips ? 0 : row, 0,
                       by_strips ? row / Atom::kRows >> (parts - 1) : 0, tile.expert,
                       ptx::shared_address(&full), tile.rereads ? ptx::kEvictNormally : ptx::kEvictFirst);
    }
  }

  const Ring<C>& ring_;
  RingCursor cursor_;
};

// Eight threads share a token's 128 bytes. Rows of the stage past the tile's tokens keep what they held: they
// feed only sums that nobody stores.
template <class C>
class TokenProducer {
 public:
  __device__ explicit TokenProducer(const Ring<C>& ring) : ring_(ring) {}

  // x_row(token) is asked only of the tile's own tokens. It calls wake() before it reads x.
  template <class L = C, class Row, class Wake>
  __device__ __forceinline__ void fetch(const Tile& tile, const Row& x_row, const Wake& wake) {
    constexpr int kRuns = L::kTokens / 8;
    constexpr int kElementsIn16 = L::kFp8Tokens ? 16 : 8;
    const Problem& problem = tile.problem;
    const gpu::Gemm::Input& x = problem.gemm.x;
    const int thread = static_cast<int>(threadIdx.x) - 32, token = thread / 8, piece = thread % 8;
    const auto row_of = [&](int wanted) -> uint32_t { return x_row(::min(wanted, tile.tokens - 1)); };
    const auto stride = static_cast<uint32_t>(x.stride) / kElementsIn16;
    uint32_t offsets[kRuns];  // in units of 16 bytes, which reaches 64 GiB
#pragma unroll
    for (int run = 0; run < kRuns; ++run) offsets[run] = ptx::opaque(row_of(8 * run + token) * stride);
    const uint4* from = ptx::opaque(static_cast<const uint4*>(x.data) +
                                    tile.expert * x.expert_stride / kElementsIn16 + piece);
    const float* scales =
        L::kFp8Tokens ? ptx::opaque(x.scales + row_of(thread) * problem.column_blocks) : nullptr;
    const uint32_t own_runs = ptx::opaque((tile.tokens + 7 - token) / 8);
    const int own_blocks = ptx::opaque((problem.gemm.weights.cols / kElementsIn16 + 7 - piece) / 8);
    const int blocks = ptx::opaque(problem.column_blocks);
    wake();
#pragma unroll 1
    for (int block = 0; block < blocks; block += L::kBlocks, cursor_.advance(ring_.shape.stages)) {
      ring_.empty(cursor_.stage).wait(cursor_.parity ^ 1);
      const uint32_t to =
          ptx::shared_address(ring_.tokens(cursor_.stage)) + token * kBlockBytes + (piece ^ token) * 16;
#pragma unroll
      for (int i = 0; L::kFp8Tokens && i < L::kBlocks && thread < tile.tokens; ++i) {
        ptx::cp_async4(ptx::shared_address(ring_.scales(cursor_.stage).of_tokens[i] + scale_index(thread)),
                       scales + ::min(block + i, blocks - 1), block + i < blocks);
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if ((run == 2 || run == 4) && 8 * run >= tile.tokens) break;
        const uint4* row = ptx::offset_by(from + 8 * block, offsets[run]);
#pragma unroll
        for (int i = 0; i < L::kBlocks; ++i)
          ptx::cp_async16_within(to + run * L::kRunPitch + i * L::kTokenPitch, row + 8 * i, run, own_runs, i,
                                 own_blocks - block);
      }
      ring_.full(cursor_.stage).arrive_after_copies();
    }
  }

  __device__ static void finish() { ptx::cp_async_wait_all(); }

 private:
  const Ring<C>& ring_;
  RingCursor cursor_;
};

}  // namespace expertly::hopper::narrow
