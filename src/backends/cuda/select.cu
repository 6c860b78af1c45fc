// An indexer's top-k, by a radix select over a token's scores. Integer counts give the same result in any
// order, and however many thread blocks share the work.
#include "backends/cuda/select.h"

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"

namespace expertly::gpu {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kPasses = 32 / kDigitBits;

// A lane's run of consecutive scores.
struct alignas(16) Run {
  static constexpr int kScores = 8;

  uint32_t scores[kScores];

  // A bit for each score that exceeds the bound.
  __device__ uint32_t above(uint32_t bound) const {
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < kScores; ++i) mask |= scores[i] > bound ? 1U << i : 0;
    return mask;
  }
};

// One token's top-k, by a cluster of kBlocks thread blocks. Each warp has a range of the scores.
template <int kBlocks>
class Chooser {
  struct alignas(16) Histogram {
    int counts[kDigits + 1];  // the last is of the scores that are out of question, which saves a branch
  };

  // For each thread block, how many of the scores that are still in question have at least this digit.
  using Tally = int[kBlocks][kDigits];

  // Scores that exceed the least that is chosen, and that equal it.
  struct alignas(8) Counts {
    int above, equal;
  };

 public:
  struct Shared {
    Histogram histograms[kPasses + 1];  // the last is for the guess
    Inbox<Tally> tallies[kPasses + 1];
    Counts warps[kWarps];
  };

  // It reads no score, so it need not wait for them.
  __device__ Chooser(Shared& shared, const uint32_t* scores, int count, int budget)
      : shared_(shared), scores_(scores), count_(count), ties_(budget) {
    const int each = round_up(ceil_div(count, kBlocks * kWarps), kWarpScores);
    first_ = uniform((block() * kWarps + warp()) * each);
    end_ = uniform(::min(first_ + each, count));
    if (BlockTeam::rank() < kDigits) {
      for (Histogram& histogram : shared.histograms) histogram.counts[BlockTeam::rank()] = 0;
    }
    __syncthreads();
    if constexpr (kBlocks > 1) {
      for (Inbox<Tally>& inbox : shared.tallies) {
        inbox.open();
        inbox.await_opening();
      }
    }
  }

  __device__ void run(int* chosen) {
    if (kBlocks > 1 && count_ / 8 > ties_) guess_digits();
#pragma unroll 1
    for (int pass = 0; unknown_ > 0 && ties_ > 0; ++pass) find_digit(pass);
    Counts earlier = count_earlier();
    for_each_run([&](const Run& run, int first) { list(run, first, earlier, chosen); });
  }

 private:
  static constexpr int kWarpScores = Run::kScores * 32;
  static constexpr int kBatch = 2;  // of runs in flight

  __device__ static int block() { return kBlocks > 1 ? static_cast<int>(Cluster::block_rank()) : 0; }
  __device__ static int warp() { return static_cast<int>(threadIdx.x / 32); }
  __device__ static int lane() { return WarpTeam::rank(); }
  __device__ static int sum(int value) { return __reduce_add_sync(kAllLanes, value); }

  // All lanes call body(run, index of its first score) together. Past the end a run has zeros, and no
  // score_key is that low.
  template <class Body>
  __device__ void for_each_run(const Body& body) const {
#pragma unroll 1
    for (int start = first_; start < end_; start += kBatch * kWarpScores) {
      const int own = start + Run::kScores * lane();
      Run runs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (own + i * kWarpScores < end_)
          runs[i] = *reinterpret_cast<const Run*>(scores_ + own + i * kWarpScores);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int first = own + i * kWarpScores, left = end_ - start - i * kWarpScores;
        if (left <= 0) break;
        if (left < kWarpScores) {
          const int present = ptx::opaque(end_ - first);  // or the compiler does this for every run
#pragma unroll
          for (int j = 0; j < Run::kScores; ++j) runs[i].scores[j] = j < present ? runs[i].scores[j] : 0;
        }
        body(runs[i], first);
      }
    }
  }

  // Two warps turn the histogram into this block's row of every block's tally. A lane has four digits, the
  // greatest first.
  __device__ void share(const Histogram& histogram, Inbox<Tally>& tally) const {
    static_assert(kDigits == 2 * 4 * 32);
    if (warp() < 2) {
      const int first = kDigits - 4 * (BlockTeam::rank() + 1);
      const auto four_at = [&](int digit) {
        return *reinterpret_cast<const int4*>(histogram.counts + digit);
      };
      const auto total = [](int4 four) { return four.x + four.y + four.z + four.w; };
      const int4 own = four_at(first);
      const int w =
          own.w + sum_of_earlier_lanes(total(own)) + warp() * sum(total(four_at(first | kDigits / 2)));
      const int z = w + own.z, y = z + own.y, x = y + own.x;
      const float4 bits{__int_as_float(x), __int_as_float(y), __int_as_float(z), __int_as_float(w)};
      int* to = &tally.contents[block()][first];
      if constexpr (kBlocks > 1) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) tally.send((block() + i) % kBlocks, to, bits);
      } else {
        *reinterpret_cast<float4*>(to) = bits;
      }
    }
    if constexpr (kBlocks > 1) {
      if (BlockTeam::rank() < kDigits) tally.await_contents();
    } else {
      __syncthreads();
    }
  }

  // Returns the greatest digit that enough scores reach, or -1. A score that is out of question has the digit
  // kDigits.
  template <class DigitOf>
  __device__ int count_digits(int pass, const DigitOf& digit_of) const {
    Histogram& histogram = shared_.histograms[pass];
    for_each_run([&](const Run& run, int /*first*/) {
#pragma unroll
      for (const uint32_t score : run.scores) atomicAdd(&histogram.counts[digit_of(score)], 1);
    });
    __syncthreads();
    share(histogram, shared_.tallies[pass]);
    int at_least = 0;
    if (BlockTeam::rank() < kDigits) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) at_least += shared_.tallies[pass].contents[i][BlockTeam::rank()];
    }
    return __syncthreads_count(at_least >= ties_) - 1;
  }

  // Leaves in question only the scores with this digit, which start with `bits` and have `shift` more.
  __device__ void narrow(int pass, int digit, uint32_t bits, int shift) {
    const Tally& tally = shared_.tallies[pass].contents;
    const int above = lane() < kBlocks && digit + 1 < kDigits ? tally[lane()][digit + 1] : 0;
    of_block_ = {of_block_.above + above, lane() < kBlocks ? tally[lane()][digit] - above : 0};
    least_ = bits << shift;
    unknown_ = shift;
    ties_ -= sum(above);

    // If all that have these bits are chosen, the other bits do not matter.
    if (ties_ == sum(of_block_.equal)) {
      least_ -= 1;
      ties_ = 0;
      of_block_ = {of_block_.above + of_block_.equal, 0};
    }
  }

  __device__ void find_digit(int pass) {
    const int shift = ::max(unknown_ - kDigitBits, 0);
    const uint32_t digits = 1U << (unknown_ - shift);
    const int digit = count_digits(pass, [&](uint32_t score) {
      const uint32_t own = (score ^ least_) >> shift;
      return own < digits ? own : kDigits;
    });
    narrow(pass, digit, least_ >> shift | digit, shift);
  }

  // The first digit is mostly exponent, and tells little. But where few are chosen, the least of them is
  // usually within a factor of four of the greatest in a small sample. If so, a pass over that range finds 15
  // bits.
  __device__ void guess_digits() {
    constexpr int kShift = 17;
    const int place = ::min(lane() / 4 * (count_ / 8) + lane() % 4 * 4, count_ - 4) & ~3;
    const uint4 sample = *reinterpret_cast<const uint4*>(scores_ + place);
    if (const int own = first_ + Run::kScores * lane(); own < end_) ptx::prefetch_l1(scores_ + own);
    const uint32_t greatest = ::max(::max(sample.x, sample.y), ::max(sample.z, sample.w));
    const int lowest = static_cast<int>(__reduce_max_sync(kAllLanes, greatest) >> kShift) - kDigits / 2;
    const int digit = count_digits(kPasses, [&](uint32_t score) {
      const int own = ::min(static_cast<int>(score >> kShift) - lowest, kDigits - 1);
      return own < 0 ? kDigits : own;
    });
    if (digit >= 0 && digit < kDigits - 1) narrow(kPasses, digit, lowest + digit, kShift);
  }

  // Among the scores before this warp's.
  __device__ Counts count_earlier() const {
    Counts own{};
    for_each_run([&](const Run& run, int /*first*/) {
      own.above += __popc(run.above(least_));
      if (ties_ > 0) own.equal += __popc(run.above(ptx::opaque(least_ - 1)) ^ run.above(least_));
    });
    own = {sum(own.above), sum(own.equal)};
    if (lane() == 0) shared_.warps[warp()] = own;
    __syncthreads();
    const Counts warps = lane() < warp() ? shared_.warps[lane()] : Counts{};
    const Counts blocks = lane() < block() ? of_block_ : Counts{};
    return {sum(warps.above + blocks.above), sum(warps.equal + blocks.equal)};
  }

  // `earlier` counts the scores before the warp's runs, and then those too.
  __device__ void list(const Run& run, int first, Counts& earlier, int* chosen) const {
    uint32_t taken = run.above(least_);
    int place = earlier.above + ::min(earlier.equal, ties_);
    earlier.above += sum(__popc(taken));
    if (earlier.equal < ties_) {
      uint32_t equal = run.above(least_ - 1) ^ taken;
      int left = ties_ - earlier.equal - sum_of_earlier_lanes(__popc(equal));
      earlier.equal += sum(__popc(equal));
      for (; equal != 0 && left > 0; equal &= equal - 1, --left) taken |= equal & -equal;
    }
    place += sum_of_earlier_lanes(__popc(taken));
#pragma unroll 1
    for (; taken != 0; taken &= taken - 1) chosen[place++] = first + __ffs(static_cast<int>(taken)) - 1;
  }

  Shared& shared_;
  const uint32_t* scores_;
  int count_;
  int first_, end_;     // the warp's scores
  uint32_t least_ = 0;  // the bits so far of the least score that is chosen
  int unknown_ = 32;    // its other bits
  int ties_;            // how many are chosen of the scores that have the known bits
  Counts of_block_{};   // in lane b, among the scores of thread block b
};

template <int kBlocks>
__global__ void __launch_bounds__(kThreads, 2) choose_kernel(const __grid_constant__ SelectRound round) {
  if constexpr (kBlocks == 1 || kCompiledForHopper) {
    __shared__ typename Chooser<kBlocks>::Shared shared;
    launch_dependents();
    const SelectOp& op = round.op;
    const int token = round.first_token + static_cast<int>(blockIdx.x / kBlocks);
    const int blocks = op.keys.finished_blocks(token);
    int* chosen = op.chosen + int64_t{token} * op.budget;
    if (blocks > op.budget) {
      Chooser<kBlocks> chooser(shared, round.scores_of(token), blocks, op.budget);
      grid_dependency_wait();
      return chooser.run(chosen);
    }
    grid_dependency_wait();
    const int first = static_cast<int>(blockIdx.x % kBlocks) * kThreads + BlockTeam::rank();
#pragma unroll 1
    for (int i = first; i < blocks; i += kBlocks * kThreads) chosen[i] = i;
  }
}

// Clusters pay where a few long sequences would leave most of the GPU idle.
void choose(const SelectRound& round, Stream stream) {
  constexpr int kBlocks = Cluster::kMaxBlocks;
  const bool spreads = round.decodes() && round.op.keys.batch.has_long_context &&
                       2 * round.tokens <= multiprocessor_count() && Card::current().runs_hopper_code();
  if (!spreads) return launch(choose_kernel<1>, {dim3(round.tokens), kThreads}, stream, round);
  launch(choose_kernel<kBlocks>,
         {.blocks = dim3(round.tokens * kBlocks), .threads = kThreads, .cluster = kBlocks, .shares_sm = true},
         stream, round);
}

int64_t stride_for(const SelectOp& op, int64_t length) {
  return round_up(max<int64_t>(length >> op.keys.block_bits, 1), SelectRound::kTileKeys);
}

// For some tokens whose sequences are no longer than this.
void select_in_rounds(const SelectOp& op, ScoreBlocks& score, int first, int end, int64_t length,
                      std::byte* scratch, Stream stream) {
  const int64_t stride = stride_for(op, length);
  const int64_t fitting = max<int64_t>(static_cast<int64_t>(op.score_bytes / sizeof(uint32_t)) / stride, 1);
  for (int64_t token = first; token < end; token += fitting) {
    const SelectRound round{op, static_cast<int>(token), static_cast<int>(min(fitting, end - token)),
                            reinterpret_cast<uint32_t*>(scratch), stride};
    if (length >> op.keys.block_bits > op.budget) score(round, stream);
    choose(round, stream);
  }
}

}  // namespace

size_t selection_scratch_bytes(const SelectOp& op) {
  const size_t row = sizeof(uint32_t) * stride_for(op, op.keys.batch.max_length);
  return min(row * op.keys.batch.tokens, max(op.score_bytes, row));
}

// A graph serves decoding at every length. Prompts have none, and their pages bound their lengths.
void select(const SelectOp& op, ScoreBlocks& score, std::byte* scratch, Stream stream) {
  const Batch& batch = op.keys.batch;
  select_in_rounds(op, score, 0, batch.decoding, batch.max_length, scratch, stream);
  select_in_rounds(op, score, batch.decoding, batch.tokens,
                   min<int64_t>(batch.max_length, int64_t{batch.prompt_pages} * kPageTokens), scratch,
                   stream);
}

}  // namespace expertly::gpu
