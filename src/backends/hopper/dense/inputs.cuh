// What the consumers bring to shared memory: their tokens, perhaps through the norm, and the weights' scales.
#pragma once

#include "backends/cuda/norm.cuh"
#include "backends/hopper/dense/block.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::hopper::dense {

// What a warp's butterfly would make of the warps' sums, without its five shuffles.
__device__ __forceinline__ float sum_of_warps(const float (&sums)[kWarps]) {
  const auto* fours = reinterpret_cast<const float4*>(sums);
  const float4 a = fours[0], b = fours[1], c = fours[2];
  return ((a.x + c.x + b.x) + (a.z + c.z + b.z)) + ((a.y + c.y + b.y) + (a.w + c.w + b.w));
}

// Makes the tokens by `norm`, a thread for each eight columns. If `writes`, it stores the norm's results too.
template <bool kFp8>
__device__ __forceinline__ void normalize_tokens(const Block& block, const NormOp& norm, bool writes) {
  const int threads = block.problem.tokens.pieces.size() * (kFp8 ? 2 : 1);
  if (32 * block.warp >= threads) return;
  const uint32_t col = 8 * thread();
  const bool inside = col < norm.width;
  const bool streams = inside && norm.residual;
  const float x_scale = norm.residual ? norm.x_scale : 1;
  gpu::Floats gains{};
  if (inside) gains = *reinterpret_cast<const gpu::Floats*>(norm.weight + col);
  int token = 0;
#pragma unroll 1
  do {
    const uint32_t row = block.first_token + token, in_stream = row * norm.width + col;
    const bf16* x = norm.x + (row * static_cast<uint32_t>(norm.x_stride) + col);
    const auto* stream = reinterpret_cast<const uint4*>(norm.stream_before() + in_stream);
    constexpr uint32_t kNothing = 0x80000000;  // adding -0 changes no bit
    uint4 addend{},
        before[2] = {{kNothing, kNothing, kNothing, kNothing}, {kNothing, kNothing, kNothing, kNothing}};
    block.wake();
    ptx::load_past_l1_if(inside, reinterpret_cast<const uint4*>(x), addend);
#pragma unroll
    for (int i = 0; i < 2; ++i) ptx::load_past_l1_if(streams, stream + i, before[i]);

    gpu::Floats values;
    gpu::load_bf16x8(reinterpret_cast<const bf16*>(&addend), values.at);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values.at[i] = fmaf(values.at[i], x_scale, reinterpret_cast<const float*>(before)[i]);
    auto& squares = block.header().squares[token];
    squares[block.warp] = gpu::WarpTeam::sum(gpu::add_squares(values, 0));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::store16(norm.residual + in_stream + 4 * i, reinterpret_cast<const uint4*>(&values)[i],
                   writes && streams);
    ptx::named_barrier_sync_among(DenseBarrier::norm, threads);

    gpu::apply_norm(norm, sum_of_warps(squares), gains, values);
    uint4 packed;
    gpu::store_bf16x8(reinterpret_cast<bf16*>(&packed), values.at);  // past the row, the gains make it 0
    if constexpr (kFp8) {
      const gpu::QuantizedEight result = gpu::quantize_eight(packed);
      reinterpret_cast<uint2*>(block.staged().piece(token, col / 16))[col / 8 % 2] = result.codes;
      block.staged().scale(token, col / kScaleBlock) = result.scale;
    } else {
      *block.staged().piece(token, thread()) = packed;
    }
    ptx::store16(norm.y + (row * static_cast<uint32_t>(norm.y_stride) + col), packed, writes && inside);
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
  using Kind = StagedTokens::Kind;
  const gpu::Gemm& gemm = block.problem.gemm;
  const auto wake = [&] { block.wake(); };
  if (kFp8) fetch_weight_scales(block);
  if (norm.weight) {
    // The last block of the first product has the least else to do.
    const bool writes =
        block.problem.first_block == 0 && block.row_block == block.problem.row_blocks.size() - 1;
    normalize_tokens<kFp8>(block, norm, writes);
  } else if (kFp8 && gemm.x.scales) {
    block.staged().fetch<Kind::fp8, kConsumers>(gemm, block.first_token, block.tokens, block.warp, wake);
  } else {
    constexpr Kind kKind = kFp8 ? Kind::bf16_to_fp8 : Kind::bf16;
    block.staged().fetch<kKind, kConsumers>(gemm, block.first_token, block.tokens, block.warp, wake,
                                            kFp8 ? 0 : block.head * gemm.x.expert_stride / 8);
  }
  if (kFp8) ptx::cp_async_wait_all();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // wgmma reads the tokens
  sync_consumers();
  block.progress() = Progress::staged;
}

}  // namespace expertly::hopper::dense
