// What the consumers bring to shared memory: their tokens, perhaps through the norm, and the weights' scales.
#pragma once

#include "backends/hopper/dense/block.cuh"
#include "backends/hopper/norm.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::dense {

// Makes the tokens by the norm. If `writes`, it stores the norm's results too.
template <bool kFp8>
__device__ __forceinline__ void normalize_tokens(const Block& block, const NormOp& op, bool writes) {
  const int threads = block.problem.tokens.pieces.size() * (kFp8 ? 2 : 1);
  if (32 * block.warp >= threads) return;
  const ColumnNorm norm(op, writes);
  ColumnNorm::Inputs inputs;
  block.wake();
  norm.fetch(block.first_token, inputs);
  int token = 0;
#pragma unroll 1
  do {
    const uint32_t row = block.first_token + token;
    auto& squares = reinterpret_cast<WarpSquares&>(block.header().squares[token]);
    const gpu::Floats values = norm.add(row, inputs, squares);
    norm.fetch(row + 1, inputs, token + 1 < block.tokens);
    ptx::named_barrier_sync_among(DenseBarrier::norm, threads);
    const uint4 packed = norm.finish(row, values, squares);
    if constexpr (kFp8) {
      const gpu::QuantizedEight result = gpu::quantize_eight(packed);
      reinterpret_cast<uint2*>(block.staged<kFp8>().piece(token, threadIdx.x / 2))[threadIdx.x % 2] =
          result.codes;
      block.staged<kFp8>().scale(token, threadIdx.x / (kScaleBlock / 8)) = result.scale;
    } else {
      *block.staged<kFp8>().piece(token, thread()) = packed;
    }
  } while (++token < block.tokens);
}

// Starts to fetch the FP8 scales of the block's weights.
__device__ __forceinline__ void fetch_weight_scales(const Block& block) {
  const Weights& weights = block.weights();
  const Divisor& k_tiles = block.problem.k_tiles;
  const uint32_t blocks = has_block_scales(weights.format) ? weights.cols / kScaleBlock : 0;
#pragma unroll 1
  for (uint32_t i = thread(); i < 2 * kTileBlocks * k_tiles.value * block.share.strips; i += kConsumers) {
    const uint32_t tile = i / (2 * kTileBlocks), part = block.gated() ? i / kTileBlocks % 2 : 0;
    const uint32_t column = k_tiles.remainder(tile) * kTileBlocks + i % kTileBlocks;
    const uint32_t row = part * ceil_div<uint32_t>(weights.rows, kScaleBlock) +
                         static_cast<uint32_t>(block.first_output(k_tiles.quotient(tile))) / kScaleBlock;
    float* to = &block.weight_scales(0, 0, 0)->x + i;
    if (column < blocks) {
      ptx::cp_async4(ptx::shared_address(to), weights.scales + row * blocks + column, true);
    } else {
      *to = 1;
    }
  }
}

// Brings in all that the consumers multiply by, and syncs them.
template <bool kFp8>
__device__ __forceinline__ void stage_inputs(const Block& block, const NormOp& norm) {
  const gpu::Gemm& gemm = block.problem.gemm;
  const auto wake = [&] { block.wake(); };
  if (kFp8) fetch_weight_scales(block);
  if (norm.weight) {
    // The last block of the first product has the least else to do.
    const bool writes =
        block.problem.first_block == 0 && block.row_block == block.problem.row_blocks.size() - 1;
    normalize_tokens<kFp8>(block, norm, writes);
  } else if (kFp8 && gemm.x.scales) {
    block.staged<kFp8>().template fetch<Staged::fp8>(gemm, block.first_token, block.tokens, block.warp,
                                                     kConsumers, wake);
  } else {
    constexpr Staged kKind = kFp8 ? Staged::bf16_to_fp8 : Staged::bf16;
    block.staged<kFp8>().template fetch<kKind>(gemm, block.first_token, block.tokens, block.warp, kConsumers,
                                               wake, kFp8 ? 0 : block.head * gemm.x.expert_stride / 8);
  }
  if (kFp8) ptx::cp_async_wait_all();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // wgmma reads the tokens
  sync_consumers();
  block.progress() = Progress::staged;
}

}  // namespace expertly::hopper::dense
