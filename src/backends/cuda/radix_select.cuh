// The top-k of a list of scores, by one thread block, or by a cluster whose blocks each have a part of the
// list. Integer counts give the same result in any order, and however many blocks share the work.
//
// A list has `count` scores, none of them 0, and keeps each run of four together. The one at index + offset
// is scores[position(index, offset)], where the offset is a multiple of 128.
#pragma once

#include <cuda/ptx>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/registers.cuh"

namespace expertly::gpu {

constexpr int kRunScores = 4;

// Of a thread block's scores, it takes those above `least`, and the first `ties` that equal it.
struct Cut {
  uint32_t least;
  int ties = 0;
  int earlier = 0;  // the scores that the blocks before this one take
};

// A warp's stretch of a list, whose runs its lanes take in turn. Past the end there are zeros.
template <int kRuns>
struct Stretch {
  static constexpr int kWarpRun = 32 * kRunScores, kScores = kRuns * kWarpRun;

  uint32_t positions[kRuns];
  uint32_t scores[kRuns][kRunScores];

  template <class List>
  __device__ Stretch(const List& list, int first) {
    const int own = first + WarpTeam::rank() * kRunScores, left = list.count - own;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      uint4 run{};
      positions[i] = list.position(own, i * kWarpRun);
      if (i * kWarpRun < left) run = *reinterpret_cast<const uint4*>(list.scores + positions[i]);
      memcpy(scores[i], &run, sizeof(run));
    }
    if (list.count % kRunScores == 0 || first + kScores <= list.count) return;
    const int present = ptx::opaque(left);  // or the compiler does this for every stretch
    for_each([&](int i, int j) { scores[i][j] = i * kWarpRun + j < present ? scores[i][j] : 0; });
  }

  template <class Body>
  __device__ static void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kRuns * kRunScores; ++i) body(i / kRunScores, i % kRunScores);
  }

  // A lane's marks have a byte for each run, with a bit for each of its scores.
  __device__ static uint32_t mark(int i, int j) { return 1U << (8 * i + j); }

  __device__ uint32_t marks_above(uint32_t bound) const {
    uint32_t marks = 0;
    for_each([&](int i, int j) { marks |= scores[i][j] > bound ? mark(i, j) : 0; });
    return ptx::opaque(marks);  // or the compiler keeps its parts, in more registers
  }
};

// All threads call each function together. kRuns is how many runs each takes at once: more keep more loads in
// flight, but leave more warps idle on a short list.
template <int kThreads, int kBlocks>
class RadixSelect {
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

  // For each thread block, how many of its scores have at least this digit. Those beyond the digits have
  // kDigits.
  using Tally = int[kBlocks][kDigits + 4];

 public:
  struct Shared {
    alignas(
        16) int histogram[kDigits + 2];  // the last is for the scores below the digits, which saves a branch
    alignas(16) Tally tallies[2];        // by turns, as a block may be one pass ahead of another
    uint64_t arrivals[2];                // count their bytes
    int warp_counts[2][32];
  };

  __device__ static int block() { return kBlocks > 1 ? static_cast<int>(Cluster::block_rank()) : 0; }

  __device__ RadixSelect(Shared& shared, int k)
      : shared_(shared), k_(k), warp_(uniform(BlockTeam::rank() / 32)) {
    static_assert(kThreads > kDigits);
    if (BlockTeam::rank() <= kDigits) shared.histogram[BlockTeam::rank()] = 0;
    if constexpr (kBlocks > 1) {
      if (BlockTeam::rank() < 2)
        ptx::mbarrier_init_one(ptx::shared_address(&shared.arrivals[BlockTeam::rank()]));
      ptx::fence_mbarrier_init();
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();
    }
    __syncthreads();
  }

  // A cut that takes k scores, and at most `slack` more. Each pass over the list divides a range into digits.
  // The first range is a guess, from `low` over `span` more, and a wrong one only costs time. `low` ends as a
  // bound for the scores that are taken.
  template <int kRuns, class List>
  __device__ Cut find_cut(const List& list, uint32_t& low, uint32_t span, int slack) {
    constexpr int kWidestShift = 32 - kDigitBits;
    int shift = ::max(kWidestShift - __clz(static_cast<int>(span)), 0);
#pragma unroll 1
    while (true) {
      const Tally& tally = count_digits<kRuns>(list, low, shift);
      int reaching = 0;
#pragma unroll
      for (const auto& of_block : tally) reaching += of_block[::min(BlockTeam::rank(), kDigits)];
      const int digit = uniform(__syncthreads_count(BlockTeam::rank() <= kDigits && reaching >= k_)) - 1;
      if (digit < 0 || digit == kDigits) [[unlikely]] {
        if (digit < 0 && low == 1) __trap();  // fewer than k scores: an error is better than a hung GPU
        low = digit < 0 ? 1 : low;
        shift = digit < 0 ? kWidestShift : ::min(shift + kDigitBits / 2, kWidestShift);
        continue;
      }
      low += static_cast<uint32_t>(digit) << shift;
      const int* own = &tally[lane() % kBlocks][digit];
      if (of_blocks(own[0], kBlocks) <= k_ + slack) return {low - 1, 0, of_blocks(own[0], block())};
      if (shift == 0) {
        const int ties = k_ - of_blocks(own[1], kBlocks),
                  earlier = ::min(of_blocks(own[0] - own[1], block()), ties);
        return {low, ties - earlier, of_blocks(own[1], block()) + earlier};
      }
      shift = ::max(shift - kDigitBits, 0);
    }
  }

  // Calls take(place, position, score) for the scores that make the cut, whose places keep the list's order.
  // It returns their number, and if that is more than `room`, it has left some out.
  template <int kRuns, class List, class Take>
  __device__ int filter(const List& list, Cut cut, int room, const Take& take) {
    using Own = Stretch<kRuns>;
    int taken = 0, tied = 0;
#pragma unroll 1
    for (int start = 0; start < list.count; start += kWarps * Own::kScores) {
      const int first = start + warp_ * Own::kScores;
      if (first >=
          list.count) {  // an idle warp only keeps step, since its instructions would slow the others
        if (tied < cut.ties) exchange(0);
        return taken + sum(exchange(0));
      }
      const Own own(list, first);
      uint32_t marks = own.marks_above(cut.least);
      if (tied < cut.ties) [[unlikely]] {
        number<kRuns>(own.marks_above(cut.least - 1) ^ marks, tied, INT32_MAX,
                      [&](int place, int i, int j) { marks |= place < cut.ties ? Own::mark(i, j) : 0; });
      }
      number<kRuns>(marks, taken, room,
                    [&](int place, int i, int j) { take(place, own.positions[i] + j, own.scores[i][j]); });
    }
    return taken;
  }

 private:
  __device__ static int lane() { return WarpTeam::rank(); }
  __device__ static int sum(int value) { return __reduce_add_sync(kAllLanes, value); }

  // Adds up the first `blocks` counts, where lane b has that of block b.
  __device__ static int of_blocks(int count, int blocks) {
    if constexpr (kBlocks == 1) return blocks * count;
    return sum(lane() < blocks ? count : 0);
  }

  template <int kRuns, class List>
  __device__ const Tally& count_digits(const List& list, uint32_t low, int shift) {
    using Own = Stretch<kRuns>;
#pragma unroll 1
    for (int first = warp_ * Own::kScores; first < list.count; first += kWarps * Own::kScores) {
      const Own own(list, first);
      Own::for_each([&](int i, int j) {
        const uint32_t score = own.scores[i][j];
        atomicAdd(&shared_.histogram[score < low ? kDigits + 1 : ::min((score - low) >> shift, kDigits)], 1);
      });
    }
    __syncthreads();
    const uint32_t turn = kBlocks > 1 ? passes_ % 2 : 0;
    if (warp_ == 0) tally_histogram(shared_.tallies[turn][block()], shared_.arrivals[turn]);
    if constexpr (kBlocks > 1) {
      for (uint32_t tries = 0;
           !cuda::ptx::mbarrier_try_wait_parity(&shared_.arrivals[turn], passes_ / 2 % 2);) {
        if (++tries == 1U << 26) __trap();
      }
      ++passes_;
    } else {
      __syncthreads();
    }
    return shared_.tallies[turn];
  }

  // One warp turns the histogram into this block's row of every block's tally, and clears it. A lane has
  // eight digits, the greatest first.
  __device__ void tally_histogram(int* row, uint64_t& arrivals) const {
    constexpr int kOwn = kDigits / 32;
    const int first = kDigits - kOwn * (lane() + 1), beyond = shared_.histogram[kDigits];
    auto* own = reinterpret_cast<int4*>(shared_.histogram + first);
    const int4 halves[2] = {own[0], own[1]};
    int counts[kOwn];
    memcpy(counts, halves, sizeof(counts));
#pragma unroll
    for (int i = kOwn - 1; i > 0; --i) counts[i - 1] += counts[i];
    const int before = beyond + sum_of_earlier_lanes(counts[0]);
    own[0] = own[1] = {};
    shared_.histogram[kDigits] = 0;
#pragma unroll
    for (int& count : counts) count += before;
    float4 bits[2];
    memcpy(bits, counts, sizeof(bits));
    const float4 last{__int_as_float(beyond)};

    if constexpr (kBlocks == 1) {
      reinterpret_cast<float4*>(row + first)[0] = bits[0];
      reinterpret_cast<float4*>(row + first)[1] = bits[1];
      row[kDigits] = beyond;
    } else {
      __syncwarp();
      if (lane() == 0) ptx::mbarrier_arrive_expect_tx(ptx::shared_address(&arrivals), sizeof(Tally));
      const auto send = [&](int to, int digit, float4 four) {
        ptx::st_async(ptx::cluster_address(to, row + digit), four, ptx::cluster_address(to, &arrivals));
      };
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) send((block() + i / 2) % kBlocks, first + i % 2 * 4, bits[i % 2]);
      if (lane() < kBlocks) send(lane(), kDigits, last);
    }
  }

  // Lane w gets the count of warp w. The buffers alternate, so that one barrier is enough.
  __device__ int exchange(int count) {
    int* counts = shared_.warp_counts[turn_ ^= 1];
    counts[warp_] = count;
    __syncthreads();
    return lane() < kWarps ? counts[lane()] : 0;
  }

  // Calls body(place, i, j) for each marked score, unless they do not all fit in `room`. The places start at
  // `total`, which then counts them too.
  template <int kRuns, class Body>
  __device__ void number(uint32_t marks, int& total, int room, const Body& body) {
    // These counts have a byte for each run, in which a warp's 128 scores fit.
    constexpr uint32_t kOnes = 0x01010101;
    const uint32_t pairs = marks - (marks >> 1 & 5 * kOnes);
    const auto own = static_cast<int>((pairs & 3 * kOnes) + (pairs >> 2 & 3 * kOnes));
    const uint32_t of_warp = sum(own), of_earlier_lanes = sum_of_earlier_lanes(own);

    const int counts = exchange(static_cast<int>(__dp4a(of_warp, kOnes, 0U)));
    uint32_t start = total + sum(lane() < warp_ ? counts : 0), place = 0;
    total += sum(counts);
    if (total > room) return;
    Stretch<kRuns>::for_each([&](int i, int j) {
      if (j == 0) {
        place = start + (of_earlier_lanes >> 8 * i & 0xFF);
        start += of_warp >> 8 * i & 0xFF;
      }
      if ((marks & Stretch<kRuns>::mark(i, j)) != 0) body(static_cast<int>(place++), i, j);
    });
  }

  Shared& shared_;
  int k_, warp_;
  int turn_ = 0;
  uint32_t passes_ = 0;
};

}  // namespace expertly::gpu
