// Merges the splits of sparse attention within a cluster. Each split owns some of the heads, and the others
// send it their results for those.
#pragma once

#include "backends/cuda/sparse_attention.cuh"
#include "backends/hopper/pipeline.cuh"
#include "backends/ptx/mma.cuh"
#include "backends/ptx/pointers.cuh"
#include "backends/ptx/remote.cuh"

namespace expertly::hopper::sparse {

constexpr int kRows = 64;
constexpr int kValueWidth = 512;
constexpr int kMaxClusterSplits = 5;

// One consumer's columns of one head. The state's 16 bytes also spread the rows over the banks.
struct HalfRow {
  static constexpr int kColumns = kValueWidth / 2;

  bf16 values[kColumns];
  alignas(16) gpu::SoftmaxState state;
};

using Results = HalfRow[2][kRows];

// Both consumers use it. A result is not normalised, and its state's top is a whole number. The splits'
// weights are then powers of two, so the tensor cores can apply them with no rounding.
class ClusterMerge {
 public:
  __device__ ClusterMerge(const gpu::SparseParams& params, const gpu::SparseTile& tile, int filled)
      : op_(params.op.attention),
        tile_(tile),
        splits_(params.splits),
        filled_(filled),
        each_(small_quotient(kRows + splits_ - 1, splits_)) {}

  // One thread calls this, before it arrives at the cluster's barrier.
  __device__ void expect(Barrier& landed) const {
    landed.init(1);
    landed.arrive_expecting(own_rows() * (filled_ - (tile_.split < filled_ ? 1 : 0)) * 2 * sizeof(HalfRow));
    ptx::fence_mbarrier_init();
  }

  // Sends a warp's 16 rows. Lane s serves split s, whose inbox lies where `inbox` does in this block.
  __device__ void send(const Results& results, const HalfRow* inbox, Barrier& landed) const {
    const int owner = gpu::WarpTeam::rank(), own = warp() % 4 * 16;
    const int first = ::max(own, owner * each_),
              end = ::min(::min(own + 16, tile_.rows), (owner + 1) * each_);
    if (first >= end || owner == tile_.split || tile_.split >= filled_) return;
    const HalfRow* to = inbox + slot_of(wrapped(tile_.split - owner + splits_)) + first - owner * each_;
    ptx::bulk_copy_to_remote(ptx::cluster_address(owner, to), ptx::shared_address(&results[half()][first]),
                             (end - first) * sizeof(HalfRow), ptx::cluster_address(owner, &landed));
  }

  // Merges this split's rows once they have landed. A warp has 64 columns of each.
  __device__ void finish(const Results& results, const HalfRow* inbox, Barrier& landed) const {
    const auto rows_from = [&](int turn) {
      return turn == 0 ? &results[half()][tile_.split * each_] : inbox + slot_of(turn);
    };
    Partial parts[kMaxClusterSplits];
#pragma unroll
    for (int turn = 0; turn < kMaxClusterSplits; ++turn) {
      const bool present = turn < splits_ && wrapped(tile_.split + turn) < filled_;
      parts[turn] = {rows_from(present ? turn : wrapped(splits_ - tile_.split)), present};
    }
    int first = 0;
#pragma unroll 1
    do {
      finish_rows(parts, first, [&] {
        landed.wait(0);  // each sender's waits have a limit, and its trap ends the whole grid
        if (first == 0) ptx::cluster_arrive_relaxed();
      });
    } while ((first += 16) < own_rows());
    ptx::cluster_wait();  // a block's memory goes when it exits, and others may still be copying from it
  }

 private:
  static constexpr int kWarpColumns = HalfRow::kColumns / 4;

  // This split's rows, as another has them. A split with no keys stands for the first, with no weight.
  struct Partial {
    const HalfRow* rows;
    bool present;
  };

  __device__ static int warp() { return static_cast<int>(threadIdx.x / 32); }
  __device__ static int half() { return warp() / 4; }

  __device__ int own_rows() const { return ::max(::min(tile_.rows - tile_.split * each_, each_), 0); }
  __device__ int wrapped(int split) const { return split < splits_ ? split : split - splits_; }

  // In an inbox, of the rows from the split that is `turn` places after the owner.
  __device__ int slot_of(int turn) const { return (2 * (turn - 1) + half()) * each_; }

  // Multiplies each split's 16 rows by a diagonal matrix of their weights. A row past the last stands for the
  // last. The addresses are worked out while the rows are on their way.
  template <class Await>
  __device__ void finish_rows(const Partial (&parts)[kMaxClusterSplits], int first,
                              const Await& await) const {
    const int lane = gpu::WarpTeam::rank(), count = own_rows(), column = warp() % 4 * kWarpColumns;
    const auto row_at = [&](int offset) { return ::max(::min(first + offset, count - 1), 0); };
    const bf16* values[kMaxClusterSplits];
    const gpu::SoftmaxState* states[kMaxClusterSplits][2];
#pragma unroll
    for (int turn = 0; turn < kMaxClusterSplits; ++turn) {
      const HalfRow* rows = parts[turn].rows;
      values[turn] = ptx::opaque_shared(&rows[row_at(lane % 16)].values[column + lane / 16 * 8]);
#pragma unroll
      for (int i = 0; i < 2; ++i) states[turn][i] = ptx::opaque_shared(&rows[row_at(lane / 4 + 8 * i)].state);
    }
    bf16* y =
        ptx::opaque_global(op_.y + tile_.index_of(op_, tile_.split * each_ + first + lane / 4) * kValueWidth +
                           half() * HalfRow::kColumns + column + lane % 4 * 2);
    const uint32_t on_diagonal = lane % 4 == lane / 8 ? 0xFFFFU << (lane / 4 % 2 * 16) : 0;
    await();

    gpu::SoftmaxState totals[2] = {gpu::SoftmaxState::none(), gpu::SoftmaxState::none()};
#pragma unroll
    for (int i = 0; i < 2 * kMaxClusterSplits; ++i)
      totals[i % 2].top = fmaxf(totals[i % 2].top, states[i / 2][i % 2]->top);
    float sums[kWarpColumns / 8][4] = {};
#pragma unroll
    for (int turn = 0; turn < kMaxClusterSplits; ++turn) {
      uint32_t diagonal[4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float weight = totals[i].weight(states[turn][i]->top) * (parts[turn].present ? 1.0F : 0.0F);
        totals[i].sum = fmaf(weight, states[turn][i]->sum, totals[i].sum);
        diagonal[3 * i] = gpu::pack_bf16(weight, weight) & on_diagonal;
      }
#pragma unroll
      for (int n = 0; n < kWarpColumns / 16; ++n) {
        uint32_t words[4];
        ptx::ldmatrix_transposed(words, values[turn] + 16 * n);
        ptx::mma_bf16(sums[2 * n], diagonal, words[0], words[1]);
        ptx::mma_bf16(sums[2 * n + 1], diagonal, words[2], words[3]);
      }
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + lane / 4 + 8 * i >= count) break;
#pragma unroll
      for (int n = 0; n < kWarpColumns / 8; ++n) {
        *reinterpret_cast<uint32_t*>(y + 8 * i * kValueWidth + 8 * n) =
            gpu::pack_bf16(totals[i].normalized(sums[n][2 * i]), totals[i].normalized(sums[n][2 * i + 1]));
      }
    }
  }

  const AttentionOp& op_;
  const gpu::SparseTile& tile_;
  int splits_, filled_;
  int each_;  // rows that a split owns
};

}  // namespace expertly::hopper::sparse
