// An indexer's choice, in two kernels: one scores every block that a token can see, and one finds the best by
// a radix select. Tokens take them in rounds, so that the scores fit in a bounded scratch.
#include <algorithm>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/sparse.h"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/mma.cuh"
#include "ops/sparse_parts.h"

namespace expertly::gpu {
namespace {

constexpr int kTileKeys = 16;
constexpr int kScoreWarps = 8;
constexpr int kChooseThreads = 1024;

struct Round {
  SelectOp op;
  int first_token, tokens;
  uint32_t* scores;  // [tokens, stride], as by score_key
  int64_t stride;
  int splits = 1;  // the warps that deal a token's tiles of keys among them

  __device__ uint32_t* scores_of(int token) const { return scores + (token - first_token) * stride; }
};

// A warp's queries stay in registers, as the B operand, while keys stream past as the A operand. Any order of
// a product's columns will do if both sides use it, so fragments come straight from global memory, 16 bytes
// to a lane. A score's sums take the same order wherever its token and key lie in a tile.
template <int kWidth, int kHeadTiles, int kTokenCount>
class Scorer {
 public:
  static constexpr int kTokens = kTokenCount;

  // Tokens `first` to `end` share a block table, and together see this many blocks.
  __device__ Scorer(const Round& round, int first, int end, const int* table, int blocks)
      : round_(round), keys_(round.op.keys), table_(table), first_(first), end_(end), blocks_(blocks) {
    const SelectOp& op = round.op;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int64_t token = ::min(first + tile / kHeadTiles, end - 1);
      const int head = tile % kHeadTiles * 8;
      load(queries_[tile],
           op.queries + token * op.query_stride + ::min(head + row(), op.heads - 1) * keys_.width);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int own = head + 2 * quarter() + i;
        weights_[tile][i] = own >= op.heads ? 0
                            : op.weights    ? static_cast<float>(op.weights[token * op.weight_stride + own])
                                            : 1;
      }
    }
  }

  // Pages are looked up two tiles ahead, and keys fetched one.
  __device__ void run(int split) const {
    const int step = round_.splits * kTileKeys;
    int key = split * kTileKeys + row();
    Row next[2];
    int pages[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch(next[half], page_of(key + 8 * half), key + 8 * half);
      pages[half] = page_of(key + step + 8 * half);
    }
#pragma unroll 1
    for (; key - row() < blocks_; key += step) {
      const Row now[2] = {next[0], next[1]};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        fetch(next[half], pages[half], key + step + 8 * half);
        pages[half] = page_of(key + 2 * step + 8 * half);
      }
      score(now, key);
    }
  }

 private:
  static constexpr int kTiles = kHeadTiles * kTokens;

  struct Row {
    uint4 runs[kWidth / 32];
  };

  __device__ static int row() { return WarpTeam::rank() / 4; }
  __device__ static int quarter() { return WarpTeam::rank() % 4; }

  __device__ void load(Row& to, const bf16* from) const {
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      const int col = 32 * i + 8 * quarter();
      to.runs[i] = col < keys_.width ? *reinterpret_cast<const uint4*>(from + col) : uint4{};
    }
  }

  // A key past the end stands for the last.
  __device__ int position_of(int key) const { return keys_.last_position(::min(key, blocks_ - 1)); }
  __device__ int page_of(int key) const {
    return table_[static_cast<uint32_t>(position_of(key)) / kPageTokens];
  }
  __device__ void fetch(Row& to, int page, int key) const {
    load(to, keys_.entry(keys_.row_in(page, position_of(key))));
  }

  __device__ void score(const Row (&keys)[2], int key) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (first_ + token >= end_) break;
      float totals[2] = {};
#pragma unroll
      for (int tile = token * kHeadTiles; tile < (token + 1) * kHeadTiles; ++tile) {
        float products[4] = {};
#pragma unroll
        for (int i = 0; i < kWidth / 32; ++i) {
          const uint4 upper = keys[0].runs[i], lower = keys[1].runs[i], query = queries_[tile].runs[i];
          ptx::mma_bf16(products, {upper.x, lower.x, upper.y, lower.y}, query.x, query.y);
          ptx::mma_bf16(products, {upper.z, lower.z, upper.w, lower.w}, query.z, query.w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
          totals[i / 2] = fmaf(weights_[tile][i % 2], fmaxf(products[i], 0), totals[i / 2]);
      }
      // Even lanes add up the upper key's heads, and odd ones the lower's.
      const bool odd = quarter() % 2 != 0;
      float total =
          (odd ? totals[1] : totals[0]) + __shfl_xor_sync(kAllLanes, odd ? totals[0] : totals[1], 1);
      total += __shfl_xor_sync(kAllLanes, total, 2);
      if (quarter() < 2) round_.scores_of(first_ + token)[key + 8 * quarter()] = score_key(total);
    }
  }

  const Round& round_;
  const BlockCache& keys_;
  const int* table_;
  int first_, end_, blocks_;
  Row queries_[kTiles];
  float weights_[kTiles][2];
};

// Neighbouring warps have neighbouring tokens and the same split, so in a prompt they find their keys in L1.
template <class Scorer>
__global__ void __launch_bounds__(32 * kScoreWarps, 1) score_kernel(const __grid_constant__ Round round) {
  launch_dependents_and_wait();
  const BlockCache& keys = round.op.keys;
  const int groups = ceil_div(round.tokens, Scorer::kTokens);
  const int warp = __shfl_sync(kAllLanes, static_cast<int>(blockIdx.x * kScoreWarps + threadIdx.x / 32), 0);
  const int split = warp / groups;
  if (split >= round.splits) return;
  const int start = round.first_token + warp % groups * Scorer::kTokens;
  const int stop = ::min(start + Scorer::kTokens, round.first_token + round.tokens);
#pragma unroll 1
  for (int first = start, end = start; first < stop; first = end) {
    const int* table = block_table_of(keys.batch, first);
    int blocks = 0;
    do {
      blocks = ::max(blocks, keys.finished_blocks(end++));
    } while (end < stop && block_table_of(keys.batch, end) == table);
    if (blocks > round.op.budget && split * kTileKeys < blocks)
      Scorer(round, first, end, table, blocks).run(split);
  }
}

// One token's top-k, by a thread block. Integer counts give the same result in any order.
class Chooser {
 public:
  static constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  static_assert(kDigits == 2 * kChooseThreads);

  struct Shared {
    int counts[kDigits];
    int warp_sums[32];
    int digit, wanted;
  };

  __device__ Chooser(Shared& shared, const uint32_t* scores, int count, int budget)
      : shared_(shared), scores_(scores), count_(count), ties_(budget) {}

  __device__ void run(int* chosen) {
#pragma unroll 1
    for (int shift = 32 - kDigitBits; known_ != ~0U; shift = ::max(shift - kDigitBits, 0)) find_digit(shift);

    // Each warp lists a run of the scores, after counting what the warps before it will list.
    const int each = round_up(ceil_div(count_, kChooseThreads / 32), kWarpScores);
    const int first = static_cast<int>(threadIdx.x / 32) * each, end = ::min(first + each, count_);
    int above = 0, equal = 0;
    visit(first + 4 * WarpTeam::rank(), end, kWarpScores, [&](uint32_t score) {
      above += score > least_;
      equal += score == least_;
    });
    above = __shfl_sync(kAllLanes, sum_of_earlier_threads(above), 0);
    equal = __shfl_sync(kAllLanes, sum_of_earlier_threads(equal), 0);
    for (int start = first; start < end; start += kBatch * kWarpScores) {
      uint4 runs[kBatch];
      const int own = start + 4 * WarpTeam::rank();
      load(runs, own, end, kWarpScores);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) list(runs[i], own + i * kWarpScores, end, above, equal, chosen);
    }
  }

 private:
  static constexpr int kWarpScores = 4 * 32;
  static constexpr int kBatch = 4;  // of loads in flight

  __device__ void load(uint4 (&runs)[kBatch], int first, int end, int step) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      runs[i] =
          first + i * step < end ? *reinterpret_cast<const uint4*>(scores_ + first + i * step) : uint4{};
  }

  // Calls body(score, index) for those of a run that come before `end`.
  template <class Body>
  __device__ static void for_each_of(uint4 run, int first, int end, const Body& body) {
    const uint32_t scores[4] = {run.x, run.y, run.z, run.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < end) body(scores[i], first + i);
    }
  }

  // A thread's runs of four scores, which are `step` apart.
  template <class Body>
  __device__ void visit(int first, int end, int step, const Body& body) const {
#pragma unroll 1
    for (; first < end; first += kBatch * step) {
      uint4 runs[kBatch];
      load(runs, first, end, step);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        for_each_of(runs[i], first + i * step, end, [&](uint32_t score, int /*index*/) { body(score); });
    }
  }

  __device__ int sum_of_earlier_threads(int value) const {
    const int earlier = sum_of_earlier_lanes(value);
    __syncthreads();
    if (WarpTeam::rank() == 31) shared_.warp_sums[threadIdx.x / 32] = earlier + value;
    __syncthreads();
    const bool precedes = WarpTeam::rank() < static_cast<int>(threadIdx.x / 32);
    return earlier + WarpTeam::sum(precedes ? shared_.warp_sums[WarpTeam::rank()] : 0);
  }

  // Finds the next bits of the least score that is chosen. A thread sums two digits, the greatest first.
  __device__ void find_digit(int shift) {
    const int greater = kDigits - 1 - 2 * BlockTeam::rank();
    shared_.counts[greater] = shared_.counts[greater - 1] = 0;
    __syncthreads();
    visit(4 * BlockTeam::rank(), count_, 4 * kChooseThreads, [&](uint32_t score) {
      if ((score & known_) == least_) atomicAdd(&shared_.counts[score >> shift & (kDigits - 1)], 1);
    });
    __syncthreads();
    const int first = shared_.counts[greater], second = shared_.counts[greater - 1];
    const int wanted = ties_ - sum_of_earlier_threads(first + second);
    if (wanted > 0 && wanted <= first + second) {
      shared_.digit = wanted <= first ? greater : greater - 1;
      shared_.wanted = wanted <= first ? wanted : wanted - first;
    }
    __syncthreads();
    least_ |= static_cast<uint32_t>(shared_.digit) << shift;
    known_ |= uint32_t{kDigits - 1} << shift;
    ties_ = shared_.wanted;
  }

  // `above` and `equal` count the scores before the warp's runs, and then those too.
  __device__ void list(uint4 run, int first, int end, int& above, int& equal, int* chosen) const {
    constexpr int kEqual = 1 << 16;  // both counts share a word
    int own = 0;
    for_each_of(run, first, end, [&](uint32_t score, int /*index*/) {
      own += score > least_ ? 1 : score == least_ ? kEqual : 0;
    });
    if (!__any_sync(kAllLanes, own != 0)) return;
    const int earlier = sum_of_earlier_lanes(own);
    int own_above = above + earlier % kEqual, own_equal = equal + earlier / kEqual;
    for_each_of(run, first, end, [&](uint32_t score, int index) {
      if (score > least_ || (score == least_ && own_equal < ties_))
        chosen[own_above + ::min(own_equal, ties_)] = index;
      own_above += score > least_;
      own_equal += score == least_;
    });
    above = __shfl_sync(kAllLanes, own_above, 31);
    equal = __shfl_sync(kAllLanes, own_equal, 31);
  }

  Shared& shared_;
  const uint32_t* scores_;
  int count_;
  uint32_t least_ = 0, known_ = 0;  // the least score that is chosen, and which of its bits have been found
  int ties_;                        // how many are chosen of the scores that have those bits
};

__global__ void __launch_bounds__(kChooseThreads, 1) choose_kernel(const __grid_constant__ Round round) {
  __shared__ Chooser::Shared shared;
  launch_dependents_and_wait();
  const SelectOp& op = round.op;
  const int token = round.first_token + static_cast<int>(blockIdx.x);
  const int blocks = op.keys.finished_blocks(token);
  int* chosen = op.chosen + int64_t{token} * op.budget;
  if (blocks > op.budget) return Chooser(shared, round.scores_of(token), blocks, op.budget).run(chosen);
  for (int i = BlockTeam::rank(); i < blocks; i += kChooseThreads) chosen[i] = i;
}

// Two waves of warps, or more where one sequence may have most of the keys. Each warp first loads as many
// bytes of queries as four tiles have, so it should have at least that many.
template <class Scorer>
void launch_scores(Round round, Stream stream) {
  const int groups = ceil_div(round.tokens, Scorer::kTokens);
  const bool skewed = round.op.keys.batch.skewed && round.first_token < round.op.keys.batch.decoding;
  const int filling = max(2 * multiprocessor_count() * kScoreWarps / groups, skewed ? 64 : 1);
  round.splits = static_cast<int>(min<int64_t>(filling, ceil_div(round.stride, 4 * kTileKeys)));
  launch(score_kernel<Scorer>, {dim3(ceil_div(groups * round.splits, kScoreWarps)), 32 * kScoreWarps}, stream,
         round);
}

void score(const Round& round, Stream stream) {
  if (round.op.keys.width > 128) return launch_scores<Scorer<256, 1, 2>>(round, stream);
  if (round.op.heads > 32) return launch_scores<Scorer<128, 8, 1>>(round, stream);
  if (round.op.heads > 8) return launch_scores<Scorer<128, 4, 2>>(round, stream);
  launch_scores<Scorer<128, 1, 4>>(round, stream);
}

int64_t stride_for(const SelectOp& op, int64_t length) {
  return round_up(max<int64_t>(length >> op.keys.block_bits, 1), kTileKeys);
}

// For some tokens whose sequences are no longer than this.
void select_in_rounds(const SelectOp& op, int first, int end, int64_t length, std::byte* scratch,
                      Stream stream) {
  const int64_t stride = stride_for(op, length);
  const int64_t fitting = max<int64_t>(static_cast<int64_t>(op.score_bytes / sizeof(uint32_t)) / stride, 1);
  for (int64_t token = first; token < end; token += fitting) {
    const Round round{op, static_cast<int>(token), static_cast<int>(min(fitting, end - token)),
                      reinterpret_cast<uint32_t*>(scratch), stride};
    if (length >> op.keys.block_bits > op.budget) score(round, stream);
    launch(choose_kernel, {dim3(round.tokens), kChooseThreads}, stream, round);
  }
}

}  // namespace

size_t selection_scratch_bytes(const SelectOp& op) {
  const size_t row = sizeof(uint32_t) * stride_for(op, op.keys.batch.max_length);
  return min(row * op.keys.batch.tokens, max(op.score_bytes, row));
}

// A graph serves decoding at every length. Prompts have none, and their pages bound their lengths.
void select(const SelectOp& op, std::byte* scratch, Stream stream) {
  const Batch& batch = op.keys.batch;
  select_in_rounds(op, 0, batch.decoding, batch.max_length, scratch, stream);
  select_in_rounds(op, batch.decoding, batch.tokens,
                   min<int64_t>(batch.max_length, int64_t{batch.prompt_pages} * kPageTokens), scratch,
                   stream);
}

}  // namespace expertly::gpu
