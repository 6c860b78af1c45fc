// The warpgroup that fills the ring: weights by TMA, and tokens by cp.async, which can gather.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/hopper/pipeline.cuh"
#include "backends/hopper/weight_map.h"

namespace expertly::hopper {

template <class C>
class Loader {
 public:
  __device__ Loader(const GemmParams& params, typename C::Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run() {
    Cursor<C::kStages> cursor;
    bool first_tile = true;
    for_own_tiles(params_.schedule, [&](const gpu::Tile& tile) {
      // Weights do not depend on the kernels before this one, so they can fill the ring meanwhile.
      const int early = first_tile ? min(C::kStages, params_.steps) : 0;
      for (int step = 0; step < early; ++step) load_weights(tile, step, step);
      if (first_tile) gpu::await_predecessors();
      first_tile = false;

      locate_tokens(tile);
      for (int step = 0; step < params_.steps; ++step, cursor.advance()) {
        shared_.empty[cursor.stage].wait(cursor.parity ^ 1);
        if (step >= early) load_weights(tile, step, cursor.stage);
        load_tokens(tile, step, cursor.stage);
        shared_.full[cursor.stage].arrive_after_copies();
      }
    });
    gpu::await_predecessors();  // a block with no tiles too: later kernels count on it
    gpu::await_copies();
  }

 private:
  static constexpr int kLanes = kBlockBytes / 16;  // threads on one token
  static constexpr int kTokensAtOnce = kGroupThreads / kLanes;
  static constexpr int kOwnTokens = C::kTokens / kTokensAtOnce;
  static constexpr int kElementsIn16 = C::kFp8 ? 16 : 8;

  __device__ static int thread() { return static_cast<int>(threadIdx.x) % kGroupThreads; }
  __device__ int scale_blocks() const { return ceil_div(params_.gemm.weights.cols, kScaleBlock); }

  __device__ __forceinline__ void load_weights(const gpu::Tile& tile, int step, int stage) {
    const Weights& weights = params_.gemm.weights;
    const int row = C::first_output(params_.gemm, tile);
    if (thread() == 0) {
      constexpr int kBoxes = C::kFourBit ? 1 : C::kBlocks;
      const bool by_strips = mapped_by_strips(weights);
      uint64_t policy = 0;
      if (params_.read_once) {
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      } else {
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
      }
      shared_.full[stage].arrive_expecting(C::kWeightBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        asm volatile(
            "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(
                gpu::shared_address(shared_.weights[stage] + box * (C::kWeightBytes / kBoxes))),
            "l"(&params_.map), "r"((step * C::kBlocks + box) * mapped_block_size(C::kFormat)),
            "r"(by_strips ? 0 : row), "r"(0), "r"(by_strips ? row / Atom::kRows : 0), "r"(tile.expert),
            "r"(gpu::shared_address(&shared_.full[stage])), "l"(policy)
            : "memory");
      }
    }
    // The last warp has the least other work.
    const int scale = kGroupThreads - 1 - thread();
    if (C::kFp8 && scale < 2 * C::kBlocks && has_block_scales(weights.format)) {
      const int block = step * C::kBlocks + scale / 2;
      const bool gated = weights.parts > 1;
      const int row_blocks = ceil_div(weights.rows, kScaleBlock);
      const int row_block = row / kScaleBlock + (gated ? 0 : scale % 2);
      const int matrix = tile.expert * weights.parts + (gated ? scale % 2 : 0);
      const bool valid = block < scale_blocks() && row_block < row_blocks;
      gpu::copy4_async(
          gpu::shared_address(&shared_.weight_scales[stage][scale / 2][scale % 2]),
          weights.scales + (valid ? (matrix * row_blocks + row_block) * scale_blocks() + block : 0), valid);
    }
  }

  __device__ __forceinline__ void locate_tokens(const gpu::Tile& tile) {
    const gpu::Gemm::Input& x = params_.gemm.x;
    const auto source_row = [&](int token) -> uint32_t {
      const int row = tile.first_token + min(token, tile.tokens - 1);
      return x.rows ? x.rows[row] : row;
    };
    const auto stride = static_cast<uint32_t>(x.stride / kElementsIn16);
    const auto start = static_cast<uint32_t>(tile.expert * x.step / kElementsIn16);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i)
      offsets_[i] = source_row(i * kTokensAtOnce + thread() / kLanes) * stride + start;
    if constexpr (C::kFp8) scale_offset_ = source_row(thread() % C::kTokens) * scale_blocks();
  }

  // Rows past the tile's tokens keep what they held: they feed only sums that nobody stores.
  __device__ __forceinline__ void load_tokens(const gpu::Tile& tile, int step, int stage) {
    const gpu::Gemm::Input& x = params_.gemm.x;
    const int token = thread() / kLanes;
    const int swizzled = (thread() % kLanes ^ token % 8) * 16;
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      const int piece = (step * C::kBlocks + block) * kLanes + thread() % kLanes;
      const bool valid = piece * kElementsIn16 < params_.gemm.weights.cols;
      const uint4* from = static_cast<const uint4*>(x.data) + (valid ? piece : 0);
      const uint32_t to = gpu::shared_address(&shared_.tokens[stage][block][token][swizzled]);
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        if (i * kTokensAtOnce + token < tile.tokens)
          gpu::copy16_async(to + i * kTokensAtOnce * kBlockBytes, from + offsets_[i], valid);
      }
    }
    if constexpr (C::kFp8) {
      static_assert(C::kTokens * C::kBlocks <= kGroupThreads);
      const int block = thread() / C::kTokens;
      const bool valid = step * C::kBlocks + block < scale_blocks();
      if (block < C::kBlocks && thread() % C::kTokens < tile.tokens) {
        gpu::copy4_async(gpu::shared_address(&shared_.token_scales[stage][block][thread() % C::kTokens]),
                         x.scales + scale_offset_ + (valid ? step * C::kBlocks + block : 0), valid);
      }
    }
  }

  const GemmParams& params_;
  typename C::Shared& shared_;
  uint32_t offsets_[kOwnTokens] = {};  // in units of 16 bytes, which reaches 64 GiB
  uint32_t scale_offset_ = 0;
};

}  // namespace expertly::hopper
