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
  int tiles;  // of heads, over all tokens. A tile's splits are neighbours in the grid
  int splits, tile_keys;

  // Each split's own attention, [tokens, heads, splits, value_width]. With one split, that is the operation's
  // y.
  bf16* y;
  SoftmaxState* states;  // [tokens, heads, splits], if there are several. A split with no keys writes neither

  // For a kernel whose blocks have this many heads and tiles this many keys, and of which `resident` fit on
  // an SM.
  static SparseParams plan(const SparseAttentionOp& op, std::byte* scratch, int rows, int tile_keys,
                           int resident);

  // Does nothing with one split.
  void merge(Stream stream) const;
};

// A thread block's work.
struct SparseTile {
  static constexpr int kNowhere = INT32_MAX;  // the place of a key past the end

  int token;  // among the operation's
  int kv_head, first_head, rows;
  int split;

  __device__ SparseTile(const SparseParams& params, int most_rows) {
    const SparseAttentionOp& op = params.op;
    const int group = op.attention.group(), each = ceil_div(group, most_rows);
    const int index = static_cast<int>(blockIdx.x) / params.splits;
    split = static_cast<int>(blockIdx.x) % params.splits;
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
        SoftmaxState::of_sink(split == 0 && row < rows ? op.sinks : nullptr, first_head + row);
    if (threadIdx.x % 4 != 0) state.sum = 0;
    return state;
  }

  __device__ int64_t result_of(const SparseParams& params, int row) const {
    return index_of(params.op.attention, row) * params.splits + split;
  }
  __device__ bf16* y_of(const SparseParams& params, int row) const {
    return params.y + result_of(params, row) * params.op.attention.value_width;
  }

  __device__ void store_state(const SparseParams& params, int row, SoftmaxState state) const {
    if (params.splits > 1 && row < rows) params.states[result_of(params, row)] = state;
  }
};

// A row's state with the whole of its sum, which four lanes share.
__device__ __forceinline__ SoftmaxState finished(SoftmaxState state) {
  return {state.top, sum_of_lanes<4>(state.sum)};
}

// A split's part of a token's list, in whole tiles of keys. The first is never empty, but the last ones may
// be.
struct KeyRange {
  int first, end;
  int filled;     // the splits that have keys
  int each, all;  // the keys of a full split, and of the whole list

  __device__ KeyRange(const KeyList& keys, const SparseParams& params, int split) {
    all = keys.size();
    each = round_up(ceil_div(all, params.splits), params.tile_keys);
    first = split * each;
    end = first + keys_of(split);
    filled = ceil_div(all, each);
  }

  __device__ int keys_of(int split) const { return ::max(::min(all - split * each, each), 0); }
  __device__ bool empty() const { return first >= end; }
};

// The weight of a split's y in the whole, where each run of kLanes lanes has the states of one row's splits.
template <int kLanes>
__device__ __forceinline__ float share_of_split(SoftmaxState state) {
  const float part = state.sum * ptx::exp2_approx(state.top - max_of_lanes<kLanes>(state.top));
  return __fdividef(part, sum_of_lanes<kLanes>(part));
}

__device__ __forceinline__ void add_weighted(float (&sums)[8], float weight, uint4 run) {
  float values[8];
  load_bf16x8(reinterpret_cast<const bf16*>(&run), values);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
}

// Brings kRuns runs of 8 elements of an entry to shared memory, as BF16. Run i goes to to(i), from column
// from(i); that is zeros if it is negative. BF16 is copied asynchronously, and FP8 widened on the way.
template <bool kFp8, int kRuns, class To, class From>
__device__ __forceinline__ void gather_entry(const SparseAttentionOp& op, int place, int head, const To& to,
                                             const From& from) {
  const bool present = place != SparseTile::kNowhere;
  if constexpr (kFp8) {
    const Fp8Entry entry = KeyList::fp8_entry(op, present ? place : 0, head);
    const uint32_t scales = present ? *reinterpret_cast<const uint32_t*>(entry.scales) : 0;
    uint2 codes[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      codes[i] = *reinterpret_cast<const uint2*>(entry.codes + ::max(from(i), 0));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const uint32_t scale =
          from(i) < 0 ? 0 : ptx::prmt(scales, 0, from(i) < op.attention.cache.split ? 0x1010 : 0x3232);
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
