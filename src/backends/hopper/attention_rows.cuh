// A warpgroup's 64 rows of prompt attention. As in FlashAttention-3, it scores one step's keys and adds the
// values of the step before in one turn on the tensor cores, and exponentiates while the second still runs.
#pragma once

#include "backends/cuda/softmax.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/hopper/attention_ring.cuh"

namespace expertly::hopper {

// One tile. A thread has two rows, 8 apart; element i of an accumulator is in the one that half_of(i) names.
template <class Ring>
class PromptRows {
 public:
  using Turns = ProductTurns<Ring::kGroups>;

  __device__ PromptRows(const PromptParams& params, Ring& ring, Seat seat, const PromptTile& tile)
      : params_(params), ring_(ring), seat_(seat), tile_(tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      masses_[half] = gpu::Mass::of_sink(params.op.sinks, tile.first_head + row(half) % params.group);
      if (seat.lane % 4 != 0) masses_[half].sum = 0;  // a row's four threads each keep a share
    }
  }

  __device__ void run(Cursor<Ring::kStages>& cursor) {
    ring_.of_keys[cursor.stage].full.wait(cursor.parity);
    Turns::take(seat_.group);
    start_scores(cursor.stage);
    Turns::pass(seat_.group);
    wgmma_wait<0>();
    weigh(cursor.stage, 0);
    pack_weights();

#pragma unroll 1
    for (int step = 1; step < tile_.steps; ++step) {
      const auto before = cursor;
      cursor.advance();
      ring_.of_keys[cursor.stage].full.wait(cursor.parity);
      ring_.of_values[before.stage].full.wait(before.parity);
      pin<kSums>(sums_);
      pin<kWeights>(weights_);
      Turns::take(seat_.group);
      start_scores(cursor.stage);
      start_values(before.stage);
      Turns::pass(seat_.group);
      wgmma_wait<1>();
      weigh(cursor.stage, step);
      finish_values(before.stage);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] *= decays_[half_of(i)];
      pack_weights();
    }

    ring_.of_values[cursor.stage].full.wait(cursor.parity);
    pin<kSums>(sums_);
    pin<kWeights>(weights_);
    start_values(cursor.stage);
    finish_values(cursor.stage);
    cursor.advance();
    store();
  }

 private:
  static constexpr int kValueWidth = Ring::kValueBlocks * kBlockColumns;
  static constexpr int kScores = kStepKeys / 2;
  static constexpr int kWeights = kScores / 2;
  static constexpr int kSums = kValueWidth / 2;
  static constexpr int kBlockPitch = kStepKeys * kRowBytes;

  __device__ static constexpr int half_of(int i) { return i / 2 % 2; }
  __device__ int row(int half) const {
    return 64 * seat_.group + 16 * seat_.warp + 8 * half + seat_.lane / 4;
  }

  __device__ void start_scores(int stage) {
    const SharedTile queries(ring_.queries[0][64 * seat_.group]);
    const SharedTile keys(ring_.keys[stage]);
    pin<kScores>(scores_);
    wgmma_start([&] {
      multiply_keys<false>(scores_, queries.at(0), keys.at(0));
#pragma unroll
      for (int k = 1; k < 4 * Ring::kKeyBlocks; ++k) {
        multiply_keys<true>(scores_, queries.at(k / 4 * Ring::kRows * kRowBytes + k % 4 * 32),
                            keys.at(k / 4 * kBlockPitch + k % 4 * 32));
      }
    });
  }

  __device__ void start_values(int stage) {
    const SharedTile values(ring_.values[stage]);
    wgmma_start([&] {
#pragma unroll
      for (int k = 0; k < kStepKeys / 16; ++k)
        multiply_values<kValueWidth, kBlockPitch>(sums_, weights_ + 4 * k, values.at(16 * k * kRowBytes));
    });
  }

  __device__ void finish_values(int stage) {
    wgmma_wait<0>();
    pin<kSums>(sums_);
    pin<kWeights>(weights_);
    ring_.of_values[stage].empty.arrive_as_warp(seat_.lane);
  }

  // Turns a step's finished scores into weights.
  __device__ void weigh(int stage, int step) {
    pin<kScores>(scores_);
    ring_.of_keys[stage].empty.arrive_as_warp(seat_.lane);
    if (step == tile_.steps - 1) ring_.of_queries.empty.arrive_as_warp(seat_.lane);

    const int page = tile_.first_page + 2 * step;
    const int window = params_.op.window > 0 ? params_.op.window : tile_.keys();
    const bool all_seen = page * kPageTokens + kStepKeys - 1 <= tile_.first_position &&
                          page * kPageTokens >= tile_.keys() - window;
    if (!all_seen) mask(page, window);

    const float scale = params_.op.scale * gpu::kLog2E;
    float tops[2] = {scores_[0], scores_[2]};
#pragma unroll
    for (int i = 0; i < kScores; ++i) tops[half_of(i)] = fmaxf(tops[half_of(i)], scores_[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      decays_[half] = masses_[half].raise(gpu::max_of_lanes<4>(tops[half]) * scale);
      masses_[half].sum *= decays_[half];
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      gpu::Mass& mass = masses_[half_of(i)];
      mass.sum += scores_[i] = gpu::power_of_two(fmaf(scores_[i], scale, -mass.top));
    }
    pin<kScores>(scores_);  // all this belongs before the wait for the values' product
  }

  __device__ void mask(int first_page, int window) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int half = part % 2;
      const int page = first_page + part / 2;
      const int position = tile_.first_position + ::min(row(half) / params_.group, tile_.tokens - 1);
      // The row sees the keys of the page from `oldest` to `newest`, which lie `shift` columns further on.
      const int newest = position - page * kPageTokens;
      const int oldest = ::max(newest + 1 - window, 0);
      const uint32_t count = ::max(newest + 1 - oldest, 0);
      const int own_first = seat_.lane % 4 * 2 - tile_.shift(page) - oldest;
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        float& score = scores_[part / 2 * kScores / 2 + i / 2 * 4 + 2 * half + i % 2];
        if (static_cast<uint32_t>(own_first + i / 2 * 8 + i % 2) >= count) score = -INFINITY;
      }
    }
  }

  // An accumulator's layout is that of the A operand.
  __device__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kWeights; ++i) weights_[i] = gpu::pack_bf16(scores_[2 * i], scores_[2 * i + 1]);
  }

  // Neighbouring lanes trade pairs, so that a row's four write whole sectors.
  __device__ void store() const {
    const bool odd = seat_.lane % 2 != 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const gpu::Mass mass{0, gpu::sum_of_lanes<4>(masses_[half].sum)};
      const int token = row(half) / params_.group;
      const int64_t place = int64_t{tile_.first_token + token} * params_.op.heads + tile_.first_head +
                            row(half) % params_.group;
      bf16* y = params_.op.y + place * kValueWidth + (odd ? 8 : 0) + seat_.lane % 4 / 2 * 4;
      const auto pair = [&](int j) {
        return gpu::pack_bf16(mass.share(sums_[4 * j + 2 * half]), mass.share(sums_[4 * j + 2 * half + 1]));
      };
#pragma unroll
      for (int j = 0; j < kValueWidth / 8; j += 2) {
        const uint32_t first = pair(j);
        const uint32_t second = pair(j + 1);
        const uint32_t got = __shfl_xor_sync(gpu::kAllLanes, odd ? first : second, 1);
        if (token < tile_.tokens)
          *reinterpret_cast<uint2*>(y + 8 * j) = odd ? uint2{got, second} : uint2{first, got};
      }
    }
  }

  const PromptParams& params_;
  Ring& ring_;
  Seat seat_;
  PromptTile tile_;
  gpu::Mass masses_[2];
  float decays_[2];
  float scores_[kScores];
  uint32_t weights_[kWeights];
  float sums_[kSums] = {};
};

}  // namespace expertly::hopper
