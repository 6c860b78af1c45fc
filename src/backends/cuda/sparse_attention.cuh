// What the sparse attention kernels share. Every token has its own list of keys, so prompts and decoding are
// alike: a thread block takes some heads of one token, and gathers that list, or a split of it.
#pragma once

#include "backends/cuda/attention_stage.cuh"
#include "backends/cuda/softmax.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"
#include "ops/sparse_parts.h"

namespace expertly::gpu {

struct SparseParams {
  SparseAttentionOp op;
  int tiles;  // of heads, over all tokens: the grid's x
  int splits;

  // With several splits, their results: [tokens, heads, splits], and as many rows of unnormalised sums.
  SoftmaxState* states;
  float* values;

  // For a kernel whose blocks have this many heads, and of which this many fit on an SM.
  static SparseParams plan(const SparseAttentionOp& op, std::byte* scratch, int rows, int resident);

  // Does nothing with one split.
  void merge(Stream stream) const;
};

// A thread block's work.
struct SparseTile {
  static constexpr int kNowhere = INT32_MAX;  // the place of a key past the end

  int token;  // among the operation's
  int kv_head, first_head, rows;

  __device__ SparseTile(const SparseAttentionOp& op, int most_rows) {
    const int group = op.attention.group(), each = ceil_div(group, most_rows);
    const auto index = static_cast<int>(blockIdx.x);
    token = index / each / op.attention.cache.heads;
    kv_head = index / each % op.attention.cache.heads;
    first_head = kv_head * group + index % each * most_rows;
    rows = ::min(group - index % each * most_rows, most_rows);
  }

  __device__ int64_t index_of(const AttentionOp& op, int row) const {
    return int64_t{token} * op.heads + first_head + row;
  }

  // The sink belongs to the first split, and to one of the four lanes that share a row's sum.
  __device__ SoftmaxState first_state(const AttentionOp& op, int row) const {
    SoftmaxState state =
        SoftmaxState::of_sink(blockIdx.y == 0 && row < rows ? op.sinks : nullptr, first_head + row);
    if (threadIdx.x % 4 != 0) state.sum = 0;
    return state;
  }

  // Stores an accumulator whose rows are `row` and the one 8 below, and whose columns start at `first_col`.
  template <int kSums>
  __device__ void store(const SparseParams& params, const float* sums, const SoftmaxState (&states)[2],
                        int row, int first_col) const {
    const AttentionOp& op = params.op.attention;
    const int own_col = first_col + static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SoftmaxState state{states[half].top, sum_of_lanes<4>(states[half].sum)};
      if (row + 8 * half >= rows) continue;
      const int64_t index = index_of(op, row + 8 * half) * params.splits + blockIdx.y;
      if (params.splits > 1 && own_col == 0) params.states[index] = state;
#pragma unroll
      for (int j = 0; j < kSums / 4; ++j) {
        const int64_t at = index * op.value_width + own_col + 8 * j;
        const float first = sums[4 * j + 2 * half], second = sums[4 * j + 2 * half + 1];
        if (own_col + 8 * j >= op.value_width) break;
        if (params.splits > 1) {
          *reinterpret_cast<float2*>(params.values + at) = {first, second};
        } else {
          *reinterpret_cast<uint32_t*>(op.y + at) =
              pack_bf16(state.normalized(first), state.normalized(second));
        }
      }
    }
  }
};

// The thread block's part of a token's list, in whole tiles of keys. It may be empty.
struct KeyRange {
  int first, end;

  __device__ KeyRange(const KeyList& keys, int splits, int tile_keys) {
    const int each = round_up(ceil_div(keys.size(), splits), tile_keys);
    first = static_cast<int>(blockIdx.y) * each;
    end = ::min(first + each, keys.size());
  }
};

// Brings kRuns runs of 8 elements of an entry to shared memory, as BF16. Run i goes to to(i), from column
// from(i); that is zeros if it is negative. BF16 is copied asynchronously, and FP8 widened on the way.
template <bool kFp8, int kRuns, class To, class From>
__device__ __forceinline__ void gather_entry(const SparseAttentionOp& op, int place, int head, const To& to,
                                             const From& from) {
  const bool present = place != SparseTile::kNowhere;
  if constexpr (kFp8) {
    const KvCache& cache = op.attention.cache;
    const uint8_t* entry = cache.bytes(present ? place : 0, head);
    const uint32_t scales = present ? *reinterpret_cast<const uint32_t*>(cache.scales(place, head)) : 0;
    uint2 codes[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) codes[i] = *reinterpret_cast<const uint2*>(entry + ::max(from(i), 0));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const uint32_t scale = from(i) < 0 ? 0 : ptx::prmt(scales, 0, from(i) < cache.split ? 0x1010 : 0x3232);
      const auto pair = [&](uint32_t word, int first) {
        return times(times(CodeStage<32, 128>::widen(word, first, first + 1), power(126)), scale);
      };
      *reinterpret_cast<uint4*>(to(i)) = {pair(codes[i].x, 0), pair(codes[i].x, 2), pair(codes[i].y, 0),
                                          pair(codes[i].y, 2)};
    }
  } else {
    const bf16* entry = KeyList::entry(op, present ? place : 0, head);
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      ptx::cp_async16(ptx::shared_address(to(i)), entry + ::max(from(i), 0), present && from(i) >= 0);
  }
}

// The online softmax over one tile's scores, in an accumulator's layout. `keys` of them are real. It rounds
// the weights to BF16, as an A operand, and gives what each row's sums so far must be multiplied by.
template <int kScores>
__device__ __forceinline__ void weigh_scores(float (&scores)[kScores], float scale, int keys,
                                             SoftmaxState (&states)[2], uint32_t (&weights)[kScores / 2],
                                             float (&decays)[2]) {
  if (keys < 2 * kScores) {
    const int own = keys - static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = i / 4 * 8 + i % 2 < own ? scores[i] : -INFINITY;
  }
  scale *= kLog2E;
  float tops[2] = {scores[0], scores[2]};
#pragma unroll
  for (int i = 0; i < kScores; ++i) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    decays[half] = states[half].raise(max_of_lanes<4>(tops[half]) * scale);
    states[half].sum *= decays[half];
  }
#pragma unroll
  for (int i = 0; i < kScores; i += 2) {
    SoftmaxState& state = states[i / 2 % 2];
    const float first = ptx::exp2_approx(fmaf(scores[i], scale, -state.top));
    const float second = ptx::exp2_approx(fmaf(scores[i + 1], scale, -state.top));
    state.sum += first + second;
    weights[i / 2] = pack_bf16(first, second);
  }
}

}  // namespace expertly::gpu
