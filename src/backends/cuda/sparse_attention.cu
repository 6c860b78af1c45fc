// Sparse attention on mma.sync. A thread block has 16 heads. Its warps each score a quarter of a key's
// columns, add those up through shared memory, and then each mix a quarter of the values.
#include <algorithm>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/sparse.h"
#include "backends/cuda/sparse_attention.cuh"
#include "backends/ptx/mma.cuh"

namespace expertly::gpu {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kRows = 16;
constexpr int kTileKeys = 32;
constexpr int kListedKeys = 1024;  // whose places are looked up together, as each takes two dependent loads
constexpr int kMaxSplits = 32;
constexpr int kMergeColumns = 32 * 8;  // of a warp
constexpr int kMaxMultiprocessors = 132;
constexpr int kMaxSplitRows = 64 * kMaxMultiprocessors;  // as many heads as a GPU works on at once

// A latent entry's values are its first columns. Otherwise they follow its key.
template <int kKeyWidth, int kValueWidth, bool kLatent, bool kFp8>
class SparseBlock {
  static constexpr int kValueColumn = kLatent ? 0 : kKeyWidth;
  static constexpr int kEntryWidth = max(kKeyWidth, kValueColumn + kValueWidth);
  static constexpr int kKeySteps = kKeyWidth / kWarps / 16, kValueSteps = kValueWidth / kWarps / 16;

 public:
  using Stage = bf16[kTileKeys][kEntryWidth + 8];  // the padding spreads ldmatrix's rows over the banks

  struct Shared {
    Stage stages[2];
    float4 scores[kWarps][kTileKeys / 8][32];
    int places[kListedKeys];
  };

  __device__ SparseBlock(const SparseParams& params, Shared& shared, const SparseTile& tile)
      : params_(params), op_(params.op.attention), shared_(shared), tile_(tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane() / 4 + 8 * half;
      states_[half] = tile_.first_state(op_, row);
      const bf16* query = op_.queries + tile_.index_of(op_, row) * op_.key_width;
#pragma unroll
      for (int i = 0; i < 2 * kKeySteps; ++i) {
        const int col = warp() * 16 * kKeySteps + 8 * i + lane() % 4 * 2;
        queries_[i / 2][i % 2 * 2 + half] =
            row < tile_.rows && col < op_.key_width ? *reinterpret_cast<const uint32_t*>(query + col) : 0;
      }
    }
  }

  __device__ void run(const KeyList& keys, KeyRange range) {
#pragma unroll 1
    for (int first = range.first; first < range.end; first += kListedKeys) {
      const int count = ::min(range.end - first, kListedKeys);
#pragma unroll 4
      for (int i = BlockTeam::rank(); i < round_up(count, kTileKeys); i += kThreads)
        shared_.places[i] = i < count ? keys.place(first + i) : SparseTile::kNowhere;
      __syncthreads();
      fetch(0);
#pragma unroll 1
      for (int key = 0; key < count; key += kTileKeys) {
        ptx::cp_async_wait_all();
        __syncthreads();
        if (key + kTileKeys < count) fetch(key + kTileKeys);
        take(stage_of(key), count - key);
      }
    }
    store();
  }

 private:
  __device__ static int warp() { return BlockTeam::rank() / 32; }
  __device__ static int lane() { return WarpTeam::rank(); }
  __device__ Stage& stage_of(int key) const { return shared_.stages[key / kTileKeys % 2]; }

  // Eight lanes take each key.
  __device__ void fetch(int first) const {
    const auto column = [](int run) { return 64 * run + lane() % 8 * 8; };
    const auto source = [&](int run) {
      const int col = column(run);
      if (64 * run < kKeyWidth) return col < op_.key_width ? col : -1;
      return col - kKeyWidth < op_.value_width ? col - kKeyWidth + op_.value_column : -1;
    };
#pragma unroll
    for (int i = 0; i < kTileKeys; i += kThreads / 8) {
      const int key = i + BlockTeam::rank() / 8;
      gather_entry<kFp8, kEntryWidth / 64>(
          params_.op, shared_.places[first + key], tile_.kv_head,
          [&](int run) { return &stage_of(first)[key][column(run)]; }, source);
    }
  }

  __device__ void score(const Stage& stage, float (&scores)[kTileKeys / 2]) const {
    float own[kTileKeys / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kKeySteps; ++k) {
#pragma unroll
      for (int n = 0; n < kTileKeys / 16; ++n) {
        uint32_t keys[4];
        ptx::ldmatrix(keys, &stage[16 * n + lane() / 16 * 8 + lane() % 8]
                                  [16 * (warp() * kKeySteps + k) + lane() / 8 % 2 * 8]);
        ptx::mma_bf16(own[2 * n], queries_[k], keys[0], keys[1]);
        ptx::mma_bf16(own[2 * n + 1], queries_[k], keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int n = 0; n < kTileKeys / 8; ++n)
      shared_.scores[warp()][n][lane()] = {own[n][0], own[n][1], own[n][2], own[n][3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarps * kTileKeys / 8; ++i) {
      const float4 part = shared_.scores[i % kWarps][i / kWarps][lane()];
      const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i / kWarps * 4 + j] += parts[j];
    }
  }

  __device__ void take(const Stage& stage, int keys) {
    float scores[kTileKeys / 2] = {}, decays[2];
    uint32_t weights[kTileKeys / 4];
    score(stage, scores);
    weigh_scores(scores, op_.scale, keys, states_, weights, decays);
#pragma unroll
    for (int i = 0; i < 8 * kValueSteps; ++i) sums_[i / 4][i % 4] *= decays[i / 2 % 2];
#pragma unroll
    for (int k = 0; k < kTileKeys / 16; ++k) {
      const uint32_t own[4] = {weights[4 * k], weights[4 * k + 1], weights[4 * k + 2], weights[4 * k + 3]};
#pragma unroll
      for (int n = 0; n < kValueSteps; ++n) {
        uint32_t values[4];
        ptx::ldmatrix_transposed(
            values,
            &stage[16 * k + lane() % 16][kValueColumn + 16 * (warp() * kValueSteps + n) + lane() / 16 * 8]);
        ptx::mma_bf16(sums_[2 * n], own, values[0], values[1]);
        ptx::mma_bf16(sums_[2 * n + 1], own, values[2], values[3]);
      }
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane() / 4 + 8 * half;
      const SoftmaxState state = finished(states_[half]);
      if (warp() == 0 && lane() % 4 == 0) tile_.store_state(params_, row, state);
#pragma unroll
      for (int n = 0; n < 2 * kValueSteps; ++n) {
        const int col = warp() * 16 * kValueSteps + 8 * n + lane() % 4 * 2;
        if (row >= tile_.rows || col >= op_.value_width) break;
        *reinterpret_cast<uint32_t*>(tile_.y_of(params_, row) + col) =
            pack_bf16(state.normalized(sums_[n][2 * half]), state.normalized(sums_[n][2 * half + 1]));
      }
    }
  }

  const SparseParams& params_;
  const AttentionOp& op_;
  Shared& shared_;
  SparseTile tile_;
  SoftmaxState states_[2];
  uint32_t queries_[kKeySteps][4];
  float sums_[2 * kValueSteps][4] = {};
};

template <class Block>
__global__ void __launch_bounds__(kThreads, 2) sparse_kernel(const __grid_constant__ SparseParams params) {
  extern __shared__ __align__(128) uint4 sparse_memory[];
  launch_dependents();
  const SparseTile tile(params, kRows);
  const KeyList keys(params.op, params.op.first_token + tile.token);
  const KeyRange range(keys, params, tile.split);
  grid_dependency_wait();
  if (range.empty()) return;
  Block(params, *reinterpret_cast<typename Block::Shared*>(sparse_memory), tile).run(keys, range);
}

// A warp for some columns of each head of each token. A split past the last stands for the last, with no
// weight, so that no load is behind a branch.
template <int kSplits>
__global__ void __launch_bounds__(kThreads, 1) merge_kernel(const __grid_constant__ SparseParams params) {
  launch_dependents();
  const AttentionOp& op = params.op.attention;
  const auto row = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (row >= params.op.token_count() * op.heads) return;
  const int filled = KeyRange(KeyList(params.op, params.op.first_token + row / op.heads), params, 0).filled;
  const int lane = WarpTeam::rank(), col = static_cast<int>(blockIdx.y) * kMergeColumns + 8 * lane;
  const int64_t first = int64_t{row} * params.splits;
  const bf16* y = params.y + first * op.value_width + ::min(col, op.value_width - 8);
  grid_dependency_wait();

  const SoftmaxState state = params.states[first + ::min(lane, filled - 1)];
  uint4 runs[kSplits];
#pragma unroll
  for (int i = 0; i < kSplits; ++i)
    runs[i] = *reinterpret_cast<const uint4*>(y + ::min(i, filled - 1) * op.value_width);
  const float share = share_of_split<kSplits>({state.top, lane < filled ? state.sum : 0});
  float sums[8] = {};
#pragma unroll
  for (int i = 0; i < kSplits; ++i) add_weighted(sums, __shfl_sync(kAllLanes, share, i), runs[i]);
  if (col < op.value_width) store_bf16x8(op.y + int64_t{row} * op.value_width + col, sums);
}

template <class Block>
void launch_as(const SparseAttentionOp& op, std::byte* scratch, Stream stream) {
  static_assert(sizeof(typename Block::Shared) <= Card::kMinSharedBytes);
  const SparseParams params = SparseParams::plan(op, scratch, kRows, kTileKeys, 2);
  launch(sparse_kernel<Block>, {dim3(params.tiles * params.splits), kThreads, sizeof(typename Block::Shared)},
         stream, params);
  params.merge(stream);
}

template <bool kFp8>
void launch_for(const SparseAttentionOp& op, std::byte* scratch, Stream stream) {
  if (op.attention.value_column == 0)
    return launch_as<SparseBlock<576, 512, true, kFp8>>(op, scratch, stream);
  launch_as<SparseBlock<256, 256, false, kFp8>>(op, scratch, stream);
}

struct SplitBuffers {
  SoftmaxState* states;
  bf16* y;

  SplitBuffers(Carver& scratch, const SparseAttentionOp& op) {
    const size_t rows =
        min<size_t>(kMaxSplitRows, size_t{kMaxSplits} * op.token_count() * op.attention.heads);
    states = scratch.take<SoftmaxState>(rows);
    y = scratch.take<bf16>(rows * op.attention.value_width);
  }
};

}  // namespace

// A split of fewer than 64 keys would write more than it reads.
SparseParams SparseParams::plan(const SparseAttentionOp& op, std::byte* scratch, int rows, int tile_keys,
                                int resident) {
  const AttentionOp& attention = op.attention;
  const int tiles = op.token_count() * attention.cache.heads * ceil_div(attention.group(), rows);
  const int filling = min(multiprocessor_count(), kMaxMultiprocessors) * resident / max(tiles, 1);
  const int most =
      std::clamp(min(filling, op.most_keys() / 64), 1, attention.batch_invariant ? 1 : kMaxSplits);
  const int key_tiles = max(ceil_div(op.most_keys(), tile_keys), 1);
  const int splits = ceil_div(key_tiles, ceil_div(key_tiles, most));  // as few as take no longer
  Carver memory(scratch);
  const SplitBuffers buffers(memory, op);
  return {op, tiles, splits, tile_keys, splits > 1 ? buffers.y : attention.y, buffers.states};
}

void SparseParams::merge(Stream stream) const {
  if (splits == 1) return;
  const dim3 blocks(ceil_div(op.token_count() * op.attention.heads, kWarps),
                    ceil_div(op.attention.value_width, kMergeColumns));
  launch(splits <= 8 ? merge_kernel<8> : merge_kernel<kMaxSplits>, {blocks, kThreads}, stream, *this);
}

size_t sparse_scratch_bytes(const SparseAttentionOp& op) { return carved_size<SplitBuffers>(op); }

void attend_sparsely(const SparseAttentionOp& op, std::byte* scratch, Stream stream) {
  op.attention.cache.is_fp8() ? launch_for<true>(op, scratch, stream)
                              : launch_for<false>(op, scratch, stream);
}

}  // namespace expertly::gpu
