// Paged causal attention on mma.sync, for GQA and absorbed MLA, prompts and decoding.
//
// A row is one query head of one token. A block takes rows that share a KV head, and walks their pages.
// Its four warps each score a quarter of a page's keys, and then each sums a quarter of the values'
// columns. A row's arithmetic is the same whatever else the block holds.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ptx.cuh"
#include "backends/cuda/teams.cuh"
#include "ops/attention_op.h"

namespace expertly::gpu {

constexpr int kAttentionWarps = 4;
constexpr int kAttentionThreads = 32 * kAttentionWarps;
constexpr float kLog2E = 1.44269504F;

// With several splits, each takes a range of pages and leaves its result here for merging.
struct AttentionSplits {
  int count;
  float* values;    // [count, tokens * heads, value_width]
  float* log_sums;  // [count, tokens * heads], base 2
};

// Narrower heads run in the next size up, padded with zeros.
template <int kKey, int kValue, bool kValueInKey, int kTiles>
struct AttentionShape {
  static constexpr int kKeyWidth = kKey;
  static constexpr int kValueWidth = kValue;
  static constexpr int kValueColumn = kValueInKey ? 0 : kKey;
  static constexpr int kRowTiles = kTiles;
  static constexpr int kRows = 16 * kTiles;
  static constexpr int kPad = 8;  // spreads ldmatrix's rows over the banks

  struct Shared {
    bf16 queries[kRows][kKey + kPad];
    bf16 pages[2][kPageTokens][(kValueInKey ? kKey : kKey + kValue) + kPad];
    bf16 probabilities[kRows][kPageTokens + kPad];
    float4 by_warp[kRows];
  };
};

// The rows of one block. Row r is head r % group of the sequence's token r / group.
struct QueryRows {
  int sequence, first_token, first_row, rows;

  __device__ static QueryRows of_block(const Batch& batch, int group, int block_rows) {
    int sequence = 0;
    int tile = static_cast<int>(gridDim.x - 1 - blockIdx.x);  // the longest first
    if (batch.tokens == batch.sequences) {
      const int each = ceil_div(group, block_rows);
      return {tile / each, tile / each, tile % each * block_rows, group};
    }
    // Allowing each sequence one spare tile gives its first tile without a prefix sum.
    const auto first_tile = [&](int s) { return batch.token_starts[s] * group / block_rows + s; };
    for (int end = batch.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_tile(middle) <= tile ? sequence : end) = middle;
    }
    tile -= first_tile(sequence);
    const int first_token = batch.token_starts[sequence];
    return {sequence, first_token, tile * block_rows,
            (batch.token_starts[sequence + 1] - first_token) * group};
  }
};

// Copies `rows` rows of `width` elements into a kRows by kWidth array, and zeroes the rest of it.
template <int kRows, int kWidth, int kPitch, class RowAddress>
__device__ __forceinline__ void fetch_rows(bf16 (*to)[kPitch], int to_column, int rows, int width,
                                           const RowAddress& address) {
  constexpr int kLanes = 8;
  for (int row = static_cast<int>(threadIdx.x) / kLanes; row < kRows; row += kAttentionThreads / kLanes) {
    const bf16* from = address(min(row, rows - 1));
#pragma unroll
    for (int start = 0; start < kWidth; start += 8 * kLanes) {
      const int col = start + static_cast<int>(threadIdx.x) % kLanes * 8;
      copy16_async(shared_address(&to[row][to_column + col]), from + (col < width ? col : 0),
                   row < rows && col < width);
    }
  }
}

template <class Shape>
__global__ void __launch_bounds__(kAttentionThreads)
    attention_kernel(const __grid_constant__ AttentionOp op, const __grid_constant__ AttentionSplits splits) {
  constexpr int kTiles = Shape::kRowTiles;
  constexpr int kWarpColumns = Shape::kValueWidth / kAttentionWarps;
  extern __shared__ uint4 attention_memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(attention_memory);
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const int lane = WarpTeam::rank();
  const int kv_head = static_cast<int>(blockIdx.y);
  const int split = static_cast<int>(blockIdx.z);
  const int group = op.heads / op.cache.heads;
  take_turn();

  const QueryRows block = QueryRows::of_block(op.batch, group, Shape::kRows);
  const int rows = min(block.rows - block.first_row, Shape::kRows);
  if (rows <= 0) return;
  const int first_position = op.batch.positions[block.first_token];
  const int* pages = op.batch.pages + op.batch.page_starts[block.sequence];
  const auto position_of = [&](int row) {
    return first_position + (block.first_row + min(row, rows - 1)) / group;
  };
  const auto head_of = [&](int row) { return kv_head * group + (block.first_row + row) % group; };
  const auto place_of = [&](int row) {
    return int64_t{block.first_token + (block.first_row + row) / group} * op.heads + head_of(row);
  };
  // Each thread has two rows of each 16, as the accumulators do.
  const auto own_row = [&](int tile, int half) { return 16 * tile + 8 * half + lane / 4; };

  const int keys = position_of(rows - 1) + 1;
  const int window = op.window > 0 ? op.window : keys;
  const int oldest_page = max(position_of(0) + 1 - window, 0) / kPageTokens;
  const int pages_each = ceil_div(ceil_div(keys, kPageTokens) - oldest_page, splits.count);
  const int first_page = oldest_page + split * pages_each;
  const int end_page = min(first_page + pages_each, ceil_div(keys, kPageTokens));

  const auto fetch_page = [&](int page) {
    const bf16* entries = op.cache.entry(pages[page] * kPageTokens, kv_head);
    const int filled = keys - page * kPageTokens;
    fetch_rows<kPageTokens, Shape::kKeyWidth>(shared.pages[page % 2], 0, filled, op.key_width,
                                              [&](int key) { return entries + key * op.cache.width; });
    if constexpr (Shape::kValueColumn > 0) {
      fetch_rows<kPageTokens, Shape::kValueWidth>(
          shared.pages[page % 2], Shape::kValueColumn, filled, op.value_width,
          [&](int key) { return entries + key * op.cache.width + op.value_column; });
    }
  };
  if (first_page < end_page) {
    fetch_rows<Shape::kRows, Shape::kKeyWidth>(shared.queries, 0, rows, op.key_width, [&](int row) {
      return op.queries + place_of(row) * op.key_width;
    });
    fetch_page(first_page);
  }

  float outputs[kTiles][kWarpColumns / 8][4] = {};
  float tops[kTiles][2];
  float sums[kTiles][2];  // this thread's share
  int positions[kTiles][2];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool sink = op.sinks && split == 0;
      tops[tile][half] = sink ? op.sinks[head_of(own_row(tile, half))] * kLog2E : -INFINITY;
      sums[tile][half] = sink && warp == 0 && lane % 4 == 0 ? 1 : 0;
      positions[tile][half] = position_of(own_row(tile, half));
    }
  }

  for (int page = first_page; page < end_page; ++page) {
    await_copies();
    __syncthreads();
    if (page + 1 < end_page) fetch_page(page + 1);
    const auto& entries = shared.pages[page % 2];

    float scores[kTiles][2][4] = {};
#pragma unroll 4
    for (int col = 0; col < Shape::kKeyWidth; col += 16) {
      uint32_t key[4];
      load_matrices(key, &entries[16 * warp + lane / 16 * 8 + lane % 8][col + lane / 8 % 2 * 8]);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint32_t query[4];
        load_matrices(query, &shared.queries[16 * tile + lane % 16][col + lane / 16 * 8]);
        mma_16x8x16(scores[tile][0], query, key[0], key[1]);
        mma_16x8x16(scores[tile][1], query, key[2], key[3]);
      }
    }

    const int own_key = 16 * warp + lane % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top = -INFINITY;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& score = scores[tile][i / 2][2 * half + i % 2];
          const int age = positions[tile][half] - (page * kPageTokens + own_key + i / 2 * 8 + i % 2);
          score = age >= 0 && age < window ? __fmul_rn(score, op.scale * kLog2E) : -INFINITY;
          top = fmaxf(top, score);
        }
        top = max_of_lanes<4>(top);
        if (lane % 4 == 0) (&shared.by_warp[own_row(tile, half)].x)[warp] = top;
      }
    }
    __syncthreads();

#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 seen = shared.by_warp[own_row(tile, half)];
        const float top = fmaxf(fmaxf(fmaxf(seen.x, seen.y), fmaxf(seen.z, seen.w)), tops[tile][half]);
        const float origin = top > -INFINITY ? top : 0;
        const float decay = exp2f(tops[tile][half] - origin);
        tops[tile][half] = top;
        float page_sum = 0;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float first = exp2f(scores[tile][i][2 * half] - origin);
          const float second = exp2f(scores[tile][i][2 * half + 1] - origin);
          page_sum += first + second;
          *reinterpret_cast<uint32_t*>(&shared.probabilities[own_row(tile, half)][own_key + 8 * i]) =
              pack_bf16(first, second);
        }
        sums[tile][half] = fmaf(sums[tile][half], decay, page_sum);
#pragma unroll
        for (auto& output : outputs[tile]) {
          output[2 * half] *= decay;
          output[2 * half + 1] *= decay;
        }
      }
    }
    __syncthreads();

#pragma unroll
    for (int key = 0; key < kPageTokens; key += 16) {
      uint32_t weights[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        load_matrices(weights[tile], &shared.probabilities[16 * tile + lane % 16][key + lane / 16 * 8]);
      }
#pragma unroll
      for (int col = 0; col < kWarpColumns; col += 16) {
        uint32_t value[4];
        load_matrices_transposed(
            value,
            &entries[key + lane % 16][Shape::kValueColumn + warp * kWarpColumns + col + lane / 16 * 8]);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma_16x8x16(outputs[tile][col / 8], weights[tile], value[0], value[1]);
          mma_16x8x16(outputs[tile][col / 8 + 1], weights[tile], value[2], value[3]);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const float sum = sum_of_lanes<4>(sums[i / 2][i % 2]);
    if (lane % 4 == 0) (&shared.by_warp[own_row(i / 2, i % 2)].x)[warp] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int tile = i / 2;
    const int half = i % 2;
    if (own_row(tile, half) >= rows) continue;
    const float4 seen = shared.by_warp[own_row(tile, half)];
    const float sum = (seen.x + seen.y) + (seen.z + seen.w);
    const int64_t place = int64_t{split} * op.batch.tokens * op.heads + place_of(own_row(tile, half));
    if (splits.count > 1 && warp == 0 && lane % 4 == 0)
      splits.log_sums[place] = tops[tile][half] + log2f(sum);
    if (sum == 0) continue;  // an empty split
    const float inverse = 1 / sum;
#pragma unroll
    for (int j = 0; j < kWarpColumns / 8; ++j) {
      const int col = warp * kWarpColumns + 8 * j + lane % 4 * 2;
      if (col >= op.value_width) break;
      const float2 pair{outputs[tile][j][2 * half] * inverse, outputs[tile][j][2 * half + 1] * inverse};
      if (splits.count > 1) {
        *reinterpret_cast<float2*>(splits.values + place * op.value_width + col) = pair;
      } else {
        *reinterpret_cast<uint32_t*>(op.y + place * op.value_width + col) = pack_bf16(pair.x, pair.y);
      }
    }
  }
}

}  // namespace expertly::gpu
