// A consumer warpgroup's 64 rows of prefill attention. As in FlashAttention-3, it scores one KV tile's keys
// and adds the values of the one before in one turn on the tensor cores, and exponentiates while the second
// GEMM still runs.
#pragma once

#include "backends/cuda/softmax.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/hopper/attention_ring.cuh"
#include "backends/hopper/quad_row.cuh"
#include "backends/ptx/mma.cuh"
#include "backends/ptx/sync.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {

// The ids of the kernel's named barriers.
enum class PrefillBarrier : uint8_t {
  turn = 1,  // and the next two: one for each consumer warpgroup
};

// The consumers start their GEMMs by turns, so that one multiplies while the others exponentiate. Each
// barrier joins the warpgroup that takes a turn and the one that passes it on.
template <int kGroups>
struct PingPong {
  __device__ static void take(int group) {
    ptx::named_barrier_sync<2 * kGroupThreads>(PrefillBarrier::turn, group);
  }
  __device__ static void pass(int group) {
    ptx::named_barrier_arrive<2 * kGroupThreads>(PrefillBarrier::turn, group == kGroups - 1 ? 0 : group + 1);
  }
};

// One tile. A thread has two rows, 8 apart; element i of an accumulator is in the one that half_of(i) names.
template <class Ring>
class PrefillConsumer {
 public:
  using Turns = PingPong<Ring::kGroups>;

  __device__ PrefillConsumer(const PrefillParams& params, Ring& ring, ThreadCoords coords,
                             const PrefillTile& tile)
      : params_(params), ring_(ring), coords_(coords), tile_(tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      states_[half] = gpu::SoftmaxState::of_sink(params.op.sinks, tile.first_head + row(half) % params.group);
      if (coords.lane % 4 != 0) states_[half].sum = 0;  // a row's four threads each keep a share
    }
  }

  __device__ void run(Cursor<Ring::kStages>& cursor) {
    // Prologue: the first KV tile's scores.
    if constexpr (Ring::kHoldsQueries) load_queries();
    ring_.of_keys[cursor.stage].full.wait(cursor.parity);
    Turns::take(coords_.group);
    start_scores(cursor.stage);
    Turns::pass(coords_.group);
    ptx::wgmma_wait<0>();
    if constexpr (Ring::kHoldsQueries) ring_.of_queries.empty.arrive_as_warp(coords_.lane);
    weigh(cursor.stage, 0);
    ring_.of_values[cursor.stage].full.wait(cursor.parity);
    pack_weights();

// Main loop: this tile's Q K^T and the last one's P V. The sums are rescaled while Q K^T runs.
#pragma unroll 1
    for (int kv_tile = 1; kv_tile < tile_.kv_tiles; ++kv_tile) {
      const auto before = cursor;
      cursor.advance();
      ring_.of_keys[cursor.stage].full.wait(cursor.parity);
      ptx::pin<kSums>(sums_);
      ptx::pin<kWeights>(weights_);
      Turns::take(coords_.group);
      start_scores(cursor.stage);
      rescale();
      start_values(before.stage);
      Turns::pass(coords_.group);
      ptx::wgmma_wait<1>();
      weigh(cursor.stage, kv_tile);
      // These values are not needed yet. But with no branch here, ptxas waits for P V before it
      // exponentiates.
      ring_.of_values[cursor.stage].full.wait(cursor.parity);
      finish_values(before.stage);
      pack_weights();
    }

    // Epilogue: the last P V.
    rescale();
    ptx::pin<kWeights>(weights_);
    start_values(cursor.stage);
    finish_values(cursor.stage);
    cursor.advance();
    store();
  }

 private:
  static constexpr int kValueWidth = Ring::kValueBlocks * kBlockColumns;
  static constexpr int kKvTileKeys = Ring::kKvTileKeys;
  static constexpr int kScores = kKvTileKeys / 2;
  static constexpr int kWeights = kScores / 2;
  static constexpr int kSums = kValueWidth / 2;
  static constexpr int kBlockPitch = kKvTileKeys * kRowBytes;

  __device__ static constexpr int half_of(int i) { return i / 2 % 2; }
  __device__ int row(int half) const {
    return 64 * coords_.group + 16 * coords_.warp + 8 * half + coords_.lane / 4;
  }

  __device__ void load_queries() {
    const int lane = coords_.lane;
#pragma unroll
    for (int k = 0; k < 4 * Ring::kKeyBlocks; ++k) {
      const uint8_t* own = ring_.queries[k / 4][64 * coords_.group + 16 * coords_.warp + lane % 16];
      ptx::ldmatrix(queries_[k], own + ((k % 4 * 2 + lane / 16) ^ lane % 8) * 16);
    }
    ptx::pin<16 * Ring::kKeyBlocks>(queries_[0]);
  }

  __device__ void start_scores(int stage) {
    const ptx::SharedTile queries(ring_.queries[0][64 * coords_.group]);
    const ptx::SharedTile keys(ring_.keys[stage]);
    const auto query = [&](int k) -> decltype(auto) {
      if constexpr (Ring::kHoldsQueries) {
        return queries_[k];
      } else {
        return queries.at(k / 4 * Ring::kRows * kRowBytes + k % 4 * 32);
      }
    };
    constexpr bool kOverwrites = kKvTileKeys == 128;  // the narrower instruction can only add
    if constexpr (!kOverwrites) {
#pragma unroll
      for (float& score : scores_) score = 0;
    }
    ptx::pin<kScores>(scores_);
    ptx::wgmma_start([&] {
      if constexpr (kOverwrites) ptx::wgmma_n128_anew(scores_, query(0), keys.at(0));
#pragma unroll
      for (int k = kOverwrites ? 1 : 0; k < 4 * Ring::kKeyBlocks; ++k)
        ptx::Wgmma<kKvTileKeys>::bf16(scores_, query(k), keys.at(k / 4 * kBlockPitch + k % 4 * 32));
    });
  }

  // Far into a prompt, few KV tiles raise the top of any of a warp's rows.
  __device__ void rescale() {
    if (__any_sync(gpu::kAllLanes, decays_[0] != 1 || decays_[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] *= decays_[half_of(i)];
    }
    ptx::pin<kSums>(sums_);
  }

  __device__ void start_values(int stage) {
    constexpr int kColumns = min(kValueWidth, 128);  // of one instruction
    const ptx::SharedTile values(ring_.values[stage]);
    ptx::wgmma_start([&] {
#pragma unroll
      for (int k = 0; k < kKvTileKeys / 16; ++k) {
#pragma unroll
        for (int column = 0; column < kValueWidth; column += kColumns) {
          ptx::wgmma_transposed_b<kColumns, kBlockPitch>(
              sums_ + column / 2, weights_ + 4 * k,
              values.at(column / kBlockColumns * kBlockPitch + 16 * k * kRowBytes));
        }
      }
    });
  }

  __device__ void finish_values(int stage) {
    ptx::wgmma_wait<0>();
    ptx::pin<kSums>(sums_);
    ptx::pin<kWeights>(weights_);
    Ring::release(ring_.of_values[stage], params_.cluster, coords_.lane);
  }

  // The online softmax: turns a KV tile's finished scores into weights.
  __device__ void weigh(int stage, int kv_tile) {
    ptx::pin<kScores>(scores_);
    Ring::release(ring_.of_keys[stage], params_.cluster, coords_.lane);
    if (!Ring::kHoldsQueries && kv_tile == tile_.kv_tiles - 1)
      ring_.of_queries.empty.arrive_as_warp(coords_.lane);

    const int page = tile_.first_page + Ring::kKvTilePages * kv_tile;
    const int window = params_.op.window > 0 ? params_.op.window : tile_.keys();
    const bool all_seen = page * kPageTokens + kKvTileKeys - 1 <= tile_.first_position &&
                          page * kPageTokens >= tile_.keys() - window;
    if (!all_seen) mask(page, window);

    const float scale = params_.op.scale * gpu::kLog2E;
    float tops[2] = {scores_[0], scores_[2]};
#pragma unroll
    for (int i = 0; i < kScores; ++i) tops[half_of(i)] = fmaxf(tops[half_of(i)], scores_[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      decays_[half] = states_[half].raise(gpu::max_of_lanes<4>(tops[half]) * scale);
      states_[half].sum *= decays_[half];
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      gpu::SoftmaxState& state = states_[half_of(i)];
      state.sum += scores_[i] = ptx::exp2_approx(fmaf(scores_[i], scale, -state.top));
    }
    ptx::pin<kScores>(scores_);  // keeps the exponentials ahead of the wait for P V
  }

  __device__ void mask(int first_page, int window) {
#pragma unroll
    for (int part = 0; part < 2 * Ring::kKvTilePages; ++part) {
      const int half = part % 2;
      const int page = first_page + part / 2;
      const int position = tile_.first_position + ::min(row(half) / params_.group, tile_.tokens - 1);
      // The row sees the keys of the page from `oldest` to `newest`, which lie `shift` columns further on.
      const int newest = position - page * kPageTokens;
      const int oldest = ::max(newest + 1 - window, 0);
      const uint32_t count = ::max(newest + 1 - oldest, 0);
      const int own_first = coords_.lane % 4 * 2 - tile_.shift(page) - oldest;
#pragma unroll
      for (int i = 0; i < kPageTokens / 4; ++i) {
        float& score = scores_[part / 2 * kPageTokens / 2 + i / 2 * 4 + 2 * half + i % 2];
        if (static_cast<uint32_t>(own_first + i / 2 * 8 + i % 2) >= count) score = -INFINITY;
      }
    }
  }

  // Rounds the weights to BF16. An accumulator's layout is that of the A operand, so no lane needs another's.
  __device__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kWeights; ++i) weights_[i] = gpu::pack_bf16(scores_[2 * i], scores_[2 * i + 1]);
  }

  __device__ void store() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const gpu::SoftmaxState state{0, gpu::sum_of_lanes<4>(states_[half].sum)};
      uint32_t pairs[kValueWidth / 8];
#pragma unroll
      for (int j = 0; j < kValueWidth / 8; ++j) {
        pairs[j] = gpu::pack_bf16(state.normalized(sums_[4 * j + 2 * half]),
                                  state.normalized(sums_[4 * j + 2 * half + 1]));
      }
      const int token = row(half) / params_.group;
      const int64_t head = int64_t{tile_.first_token + token} * params_.op.heads + tile_.first_head +
                           row(half) % params_.group;
      const bool wanted = token < tile_.tokens;
      if (!Ring::kExpanded && kValueWidth >= kScaleBlock && params_.codes) {
#pragma unroll
        for (int column = 0; column < kValueWidth; column += kScaleBlock)
          store_fp8(pairs + column / 8, head * kValueWidth + column, wanted);
      } else {
        store_bf16(pairs, head * kValueWidth, wanted);
      }
    }
  }

  __device__ void store_bf16(const uint32_t* pairs, int64_t index, bool wanted) const {
    bf16* y = params_.op.y + index + QuadSector::offset(coords_.lane);
#pragma unroll
    for (int j = 0; j < kValueWidth / 8; j += 2) {
      const uint2 four = QuadSector::trade(pairs[j], pairs[j + 1], coords_.lane);
      if (wanted) *reinterpret_cast<uint2*>(y + 8 * j) = four;
    }
  }

  __device__ void store_fp8(const uint32_t* pairs, int64_t index, bool wanted) const {
    const QuadRow values{pairs};
    const gpu::Fp8Scale scale(values.amax());
    values.store(scale, params_.codes + index, coords_.lane, wanted ? kScaleBlock : 0);
    if (wanted && coords_.lane % 4 == 0) params_.scales[index / kScaleBlock] = scale.value;
  }

  const PrefillParams& params_;
  Ring& ring_;
  ThreadCoords coords_;
  PrefillTile tile_;
  gpu::SoftmaxState states_[2];
  float decays_[2];
  uint32_t queries_[4 * Ring::kKeyBlocks][4];
  float scores_[kScores];
  uint32_t weights_[kWeights];
  float sums_[kSums] = {};
};

}  // namespace expertly::hopper
