// An indexer's top-k. A radix select reads its scores several times, so they are thinned first: to the tiles
// with the greatest maxima, and then to a shortlist in shared memory. Every step keeps the order of
// positions, which decides ties.
#include "backends/cuda/select.h"

#include <bit>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/radix_select.cuh"
#include "backends/ptx/memory.cuh"
#include "backends/ptx/pointers.cuh"

namespace expertly::gpu {
namespace {

constexpr int kTileKeys = SelectRound::kTileKeys;

// A lone thread block has enough threads to load, at once, the best tiles for a budget of 512.
template <int kBlocks>
constexpr int kThreads = kBlocks == 1 ? 640 : 512;

struct PlainList {
  const uint32_t* scores;
  int count;

  __device__ static uint32_t position(uint32_t index, uint32_t offset) { return index + offset; }
};

struct TileList {
  const uint32_t* scores;
  int count;
  const uint32_t* tiles;

  __device__ uint32_t position(uint32_t index, uint32_t offset) const {
    return (tiles + index / kTileKeys)[offset / kTileKeys] * kTileKeys + index % kTileKeys;
  }
};

// One token's top-k, by a cluster of kBlocks thread blocks. Each has a slice of the scores.
template <int kBlocks>
class Chooser {
  using Select = RadixSelect<kThreads<kBlocks>, kBlocks>;
  static constexpr int kMaxTiles = 2560, kMaxShortlist = kBlocks == 1 ? 4096 : 2048;

 public:
  struct Shared {
    alignas(16) uint32_t scores[kMaxShortlist];
    uint32_t positions[kMaxShortlist];
    uint32_t tiles[kMaxTiles + Stretch<4>::kScores / kTileKeys];  // a stretch looks past the end
    uint32_t high;                                                // the greatest score in a sample
    typename Select::Shared select;
  };

  // It reads no score, so it need not wait for them.
  __device__ Chooser(Shared& shared, const SelectRound& round, int token, int count)
      : shared_(shared), select_(shared.select, round.op.budget), op_(round.op), token_(token) {
    by_tiles_ = round.decodes() && count / kTileKeys >= 2 * op_.budget && op_.budget + slack() <= kMaxTiles;
    const int bits = by_tiles_ ? std::countr_zero<unsigned>(kTileKeys) : 0;
    const uint32_t* coarse = by_tiles_ ? round.maxima_of(token) : round.scores_of(token);
    const int lane = WarpTeam::rank(), values = count >> bits;
    const int sampled = ::min(lane / 4 * (values / 8) + lane % 4 * kRunScores, values - 1);
    sample_ = ptx::opaque_global(coarse + (sampled & -kRunScores));

    const int each = round_up(ceil_div(count, kBlocks), kRunScores * kTileKeys);
    first_ = Select::block() * each;
    slice_ = {ptx::opaque_global(round.scores_of(token) + first_), ::max(::min(count - first_, each), 0)};
    coarse_ = {ptx::opaque_global(coarse + (first_ >> bits)), slice_.count >> bits};
  }

  __device__ void run() {
    guess_range();
    int count = 0;
    if (by_tiles_) {
      const TileList tiles = best_tiles();
      count = shortlist(tiles, {low_ - 1});
      if (count > kMaxShortlist) [[unlikely]]
        return finish<2>(tiles, [](uint32_t position) { return position; });
    } else {
      count = shortlist(slice_, select_.template find_cut<4>(slice_, low_, span(), slack()));
      if (count > kMaxShortlist) [[unlikely]]
        return finish<2>(slice_, [](uint32_t position) { return position; });
    }
    finish<1>(PlainList{shared_.scores, count}, [&](uint32_t index) { return shared_.positions[index]; });
  }

 private:
  // A step that only thins the scores may keep this many more than the budget.
  __device__ int slack() const { return op_.budget / 4; }
  __device__ uint32_t span() const { return ::max(shared_.high, low_) - low_; }

  // A score's first byte is mostly exponent, and tells little. But a cut usually lies within a small sample's
  // range, and within a factor of eight of its greatest.
  __device__ void guess_range() {
    constexpr uint32_t kFactorOfEight = 3 << 23;
    if (const int own = BlockTeam::rank() * 8; own < coarse_.count) ptx::prefetch_l1(coarse_.scores + own);
    const uint4 run = *reinterpret_cast<const uint4*>(sample_);
    const uint32_t low = __reduce_min_sync(kAllLanes, ::min(::min(run.x, run.y), ::min(run.z, run.w)));
    const uint32_t high = __reduce_max_sync(kAllLanes, ::max(::max(run.x, run.y), ::max(run.z, run.w)));
    low_ = ::max(::max(low, high - ::min(high, kFactorOfEight)), 1U);
    shared_.high = high;
  }

  // Their maxima alone fill the budget, and all of those come before any score of another tile.
  __device__ TileList best_tiles() {
    const int tiles = select_.template filter<2>(
        coarse_, select_.template find_cut<2>(coarse_, low_, span(), slack()), kMaxTiles,
        [&](int place, uint32_t tile, uint32_t /*maximum*/) { shared_.tiles[place] = tile; });
    shared_.tiles[tiles] = coarse_.count;  // the unfinished one has no maximum
    __syncthreads();
    return {slice_.scores, tiles * kTileKeys + slice_.count % kTileKeys, shared_.tiles};
  }

  // Returns how many scores make the cut. They may not all fit.
  template <class List>
  __device__ int shortlist(const List& list, Cut cut) {
    const int count = select_.template filter<4>(list, cut, kMaxShortlist,
                                                 [&](int place, uint32_t position, uint32_t score) {
                                                   shared_.scores[place] = score;
                                                   shared_.positions[place] = position;
                                                 });
    __syncthreads();
    return count;
  }

  // Usually few of the scores above `low_` are left out, so the cut lies near it.
  template <int kRuns, class List, class InSlice>
  __device__ void finish(const List& list, const InSlice& in_slice) {
    const Cut cut = select_.template find_cut<kRuns>(list, low_, span() / 4, 0);
    int* chosen = op_.chosen + int64_t{token_} * op_.budget + cut.earlier;
    select_.template filter<kRuns>(list, cut, INT32_MAX,
                                   [&](int place, uint32_t position, uint32_t /*score*/) {
                                     chosen[place] = first_ + in_slice(position);
                                   });
  }

  Shared& shared_;
  Select select_;
  const SelectOp& op_;
  int token_;
  int first_;  // of the slice
  bool by_tiles_;
  PlainList slice_, coarse_;  // the second is the tiles' maxima, if they are used
  const uint32_t* sample_;
  uint32_t low_ = 0;  // a guess at the least score that is chosen, and after the first cut a bound
};

template <int kBlocks>
__global__ void __launch_bounds__(kThreads<kBlocks>, 2)
    choose_kernel(const __grid_constant__ SelectRound round) {
  if constexpr (kBlocks == 1 || kCompiledForHopper) {
    using Shared = typename Chooser<kBlocks>::Shared;
    __shared__ Shared memory;
    // Otherwise the compiler works this address out again, slowly, after most barriers.
    auto& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(ptx::shared_address(&memory))));
    const SelectOp& op = round.op;
    if (!round.has_scores()) grid_dependency_wait();  // in place of the kernel that scores
    launch_dependents();
    const int token = round.first_token + static_cast<int>(blockIdx.x / kBlocks);
    const int blocks = uniform(op.keys.finished_blocks(token));
    if (blocks > op.budget) {
      Chooser<kBlocks> chooser(shared, round, token, blocks);
      grid_dependency_wait();
      return chooser.run();
    }
    grid_dependency_wait();
    const int first = static_cast<int>(blockIdx.x % kBlocks) * kThreads<kBlocks> + BlockTeam::rank();
#pragma unroll 1
    for (int i = first; i < blocks; i += kBlocks * kThreads<kBlocks>)
      op.chosen[int64_t{token} * op.budget + i] = i;
  }
}

template <int kBlocks>
void choose_by(const SelectRound& round, Stream stream) {
  launch(choose_kernel<kBlocks>,
         {.blocks = dim3(round.tokens * kBlocks),
          .threads = kThreads<kBlocks>,
          .cluster = kBlocks,
          .shares_sm = round.decodes()},
         stream, round);
}

// Clusters pay where a few long sequences would leave most of the GPU idle. With a small budget they gain
// less than the next kernel would from having those SMs.
void choose(const SelectRound& round, bool leaves_sms, Stream stream) {
  constexpr int kSmallBudget = 512;
  const bool spreads = round.decodes() && round.op.keys.batch.has_long_context &&
                       2 * round.tokens <= multiprocessor_count() && Card::current().runs_hopper_code() &&
                       !(leaves_sms && round.op.budget <= kSmallBudget);
  spreads ? choose_by<Cluster::kMaxBlocks>(round, stream) : choose_by<1>(round, stream);
}

int64_t keys_for(const SelectOp& op, int64_t length) {
  return round_up(max<int64_t>(length >> op.keys.block_bits, 1), kTileKeys);
}

}  // namespace

size_t selection_scratch_bytes(const SelectOp& op) {
  const size_t row = sizeof(uint32_t) * SelectRound::stride_for(keys_for(op, op.keys.batch.max_length));
  return min(row * op.keys.batch.tokens, max(op.score_bytes, row));
}

void select(const SelectOp& op, ScoreBlocks& score, bool leaves_sms, std::byte* scratch, Stream stream) {
  // For some tokens whose sequences are no longer than this.
  const auto in_rounds = [&](int first, int end, int64_t length) {
    const int64_t keys = keys_for(op, length), stride = SelectRound::stride_for(keys);
    const int64_t fitting = max<int64_t>(static_cast<int64_t>(op.score_bytes / sizeof(uint32_t)) / stride, 1);
    for (int64_t token = first; token < end; token += fitting) {
      const SelectRound round{op,
                              static_cast<int>(token),
                              static_cast<int>(min(fitting, end - token)),
                              reinterpret_cast<uint32_t*>(scratch),
                              keys,
                              stride};
      if (round.has_scores()) score(round, stream);
      choose(round, leaves_sms, stream);
    }
  };
  // A graph serves decoding at every length. Prompts have none, and their pages bound their lengths.
  const Batch& batch = op.keys.batch;
  in_rounds(0, batch.decoding, batch.max_length);
  in_rounds(batch.decoding, batch.tokens,
            min<int64_t>(batch.max_length, int64_t{batch.prompt_pages} * kPageTokens));
}

}  // namespace expertly::gpu
