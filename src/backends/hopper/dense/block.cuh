// What the warps of a thread block share: its memory, and its part of the product.
#pragma once

#include "backends/hopper/dense/params.h"
#include "backends/hopper/tokens.cuh"

namespace expertly::hopper::dense {

// The ids of the kernel's named barriers.
enum class DenseBarrier : uint8_t { consumers = 1, norm };

__device__ __forceinline__ void sync_consumers() {
  ptx::named_barrier_sync<kConsumers>(DenseBarrier::consumers);
}

__device__ __forceinline__ int thread() { return gpu::BlockTeam::rank(); }
__device__ __forceinline__ int lane() { return gpu::WarpTeam::rank(); }

struct Block : SharedBytes {
  int warp;
  const Problem& problem;
  int row_block;
  const Share& share;
  int first_strip, first_token, tokens, head;

  __device__ Block(uint8_t* memory, const Problem& own, int index)
      : SharedBytes(memory),
        warp(uniform(thread() / 32)),
        problem(own),
        row_block(own.row_blocks.remainder(index)),
        share(own.shares[row_block >= own.long_shares]),
        first_strip(row_block * own.shares[1].strips + ::min(row_block, own.long_shares)),
        first_token(own.row_blocks.quotient(index) * own.block_tokens),
        tokens(::min(own.block_tokens, own.gemm.tokens - first_token)),
        head(own.head_strips.quotient(first_strip)) {}

  __device__ const Weights& weights() const { return problem.gemm.weights; }
  __device__ bool gated() const { return weights().parts > 1; }
  __device__ int first_output(int strip) const { return (first_strip + strip) * (gated() ? 8 : 16); }

  // The four-bit weights of half a strip. One past the matrix's end repeats the last.
  __device__ const uint8_t* line(int strip, int half) const {
    const int index = (first_strip + strip) * problem.strip_lines + half * problem.second_half;
    return reinterpret_cast<const uint8_t*>(weights().codes) +
           int64_t{::min(index, problem.last_line)} * problem.line_bytes;
  }

  __device__ Header& header() const { return *at<Header>(kHeaderAt); }
  __device__ volatile Progress& progress() const { return header().progress; }

  // Stages are numbered through the block's work.
  __device__ static uint32_t parity(uint32_t stage) { return stage / kBarriers % 2; }
  __device__ Barrier& full(uint32_t stage) const {
    return reinterpret_cast<Barrier&>(header().full[stage % kBarriers]);
  }
  __device__ Barrier& empty(uint32_t stage) const {
    return reinterpret_cast<Barrier&>(header().empty[stage % kBarriers]);
  }
  __device__ uint8_t* weights_at(int place) const { return at<uint8_t>(place * share.stage_bytes); }
  __device__ uint8_t* weights_in(int stage) const { return weights_at(share.stages.remainder(stage)); }
  __device__ void acquire(int stage) const { full(stage).wait(parity(stage)); }

  template <bool kFp8 = false>
  __device__ StagedTokens<kFp8> staged() const {
    return {*this, problem.tokens};
  }

  // The FP8 scales of a K tile's four blocks.
  __device__ float4* weight_scales(int strip, int k_tile, int half) const {
    return at<float4>(problem.weight_scales) + (strip * problem.k_tiles.size() + k_tile) * 2 + half;
  }

  __device__ void wake() const {
    gpu::grid_dependency_wait();
    progress() = Progress::woken;
  }
};

}  // namespace expertly::hopper::dense
