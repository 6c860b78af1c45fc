// The operations of dispatch.h, as pieces of work for any kernel.
#pragma once

#include "backends/cuda/dispatch.h"
#include "backends/cuda/quantize.cuh"

namespace expertly::gpu {

// Each run of kQuantizeLanes lanes quantises the 128 columns that it names. The whole warp must call.
__device__ __forceinline__ void quantize_at(const QuantizeOp& op, int64_t row, int group,
                                            bool wanted = true) {
  const int col = group * kScaleBlock + static_cast<int>(threadIdx.x) % kQuantizeLanes * 16;
  const bool valid = wanted && row < op.rows && col < op.cols;
  const int64_t source = valid && op.x_rows ? op.x_rows[row] : row;
  Quantized result = quantize_group(op.x + source * op.x_stride + col, valid);
  if (op.shuffled) result.codes = in_atom_order(result.codes);
  if (!valid) return;
  *reinterpret_cast<uint4*>(op.codes + row * op.cols + col) = result.codes;
  if (col % kScaleBlock == 0) op.scales[row * ceil_div(op.cols, kScaleBlock) + group] = result.scale;
}

template <class Team>
__device__ __forceinline__ void quantize_share(Team team, const QuantizeOp& op, uint32_t share) {
  const uint32_t groups = ceil_div(op.cols, kScaleBlock);
  const uint32_t group = share * (team.size() / kQuantizeLanes) + team.rank() / kQuantizeLanes;
  quantize_at(op, group / groups, static_cast<int>(group % groups));
}

struct SortMemory {
  int earlier[Routing::kMaxExperts],
      later[Routing::kMaxExperts];  // an expert's pairs before this share, and its others
  int next_rows[Routing::kMaxExperts];
};

// Where the rows and the token tiles of a warp's 32 experts begin.
__device__ __forceinline__ Band band_of_expert(const SortOp& op, const SortMemory& memory, int expert) {
  const auto tokens_of = [&](int e) { return e < op.experts ? memory.earlier[e] + memory.later[e] : 0; };
  int rows = 0;
  int tiles = 0;
  for (int e = expert % 32; e < expert; e += 32) {
    rows += tokens_of(e);
    tiles += ceil_div(tokens_of(e), op.tile_tokens);
  }
  const int tokens = tokens_of(expert);
  rows = __reduce_add_sync(kAllLanes, rows) + sum_of_earlier_lanes(tokens);
  tiles = __reduce_add_sync(kAllLanes, tiles) + sum_of_earlier_lanes(ceil_div(tokens, op.tile_tokens));
  return {expert, rows, tokens, tiles};
}

// A counting sort, in `shares` independent parts. Every share counts all the pairs, which costs less than a
// second launch, and then places its own. The order within an expert varies from run to run; a row's result
// does not depend on its place.
template <class Team>
__device__ __forceinline__ void sort_share(Team team, const SortOp& op, int share, int shares,
                                           SortMemory& memory) {
  const int thread = team.rank();
  const int each = ceil_div(op.pairs, shares);
  const int first = share * each;
  const auto in_range = [&](int id) { return id >= 0 && id < op.experts; };
  for (int e = thread; e < op.experts; e += team.size()) memory.earlier[e] = memory.later[e] = 0;
  team.sync();

  // Count each expert's pairs.
  constexpr int kLoads = 8;  // in flight at once
  for (int start = thread; start < op.pairs; start += kLoads * team.size()) {
    int ids[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      ids[i] = start + i * team.size() < op.pairs ? op.ids[start + i * team.size()] : -1;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (in_range(ids[i]))
        atomicAdd((start + i * team.size() < first ? memory.earlier : memory.later) + ids[i], 1);
    }
  }
  team.sync();

  // Turn the counts into first rows and bands.
  for (int expert = thread; expert < round_up(op.experts, 32); expert += team.size()) {
    const Band all = band_of_expert(op, memory, expert);
    if (expert >= op.experts) break;
    const int tiles = ceil_div(all.tokens, op.tile_tokens);
    for (int tile = share; tile < tiles; tile += shares)
      op.routed.bands[all.first_token_tile + tile] = all.containing(tile, op.tile_tokens);
    memory.next_rows[expert] = all.first_token + memory.earlier[expert];
    if (share > 0 || expert < op.experts - 1) continue;
    *op.routed.token_tiles = all.first_token_tile + tiles;
    op.routed.claimed[0] = op.routed.claimed[1] = 0;
  }
  team.sync();

  // Scatter this share's pairs.
  for (int pair = first + thread; pair < ::min(first + each, op.pairs); pair += team.size()) {
    const int id = op.ids[pair];
    if (!in_range(id)) continue;
    const int row = atomicAdd(memory.next_rows + id, 1);
    op.rows[pair] = row;
    op.sources[row] = pair / op.pairs_per_source;
  }
}

// The sum of a token's expert outputs, in the router's order, and of the shared expert's. The whole warp must
// call, as each lane holds one choice.
class TokenSum {
 public:
  __device__ __forceinline__ TokenSum(const CombineOp& combine, int64_t token)
      : combine_(combine), token_(token) {
    const ExpertsOp& op = combine.experts;
    const int lane = WarpTeam::rank();
    const int pair = static_cast<int>(token) * op.top_k + ::min(lane, op.top_k - 1);
    const float given_weight = op.weights[pair];
    const bool used = lane < op.top_k && op.ids[pair] >= 0 && op.ids[pair] < op.up.experts;
    const int sorted_row = combine.rows ? combine.rows[pair] : pair;
    row_ = used ? sorted_row : -1;
    weight_ = row_ < 0 ? 0 : op.weight_on_input ? 1 : given_weight;
  }

  // Stores eight columns, if they are inside the row, and returns them. It calls await_outputs() once it has
  // done all that it can without them.
  template <class Await>
  __device__ __forceinline__ uint4 store(int col, const Await& await_outputs) const {
    const ExpertsOp& op = combine_.experts;
    const int width = op.down.rows;
    const float gate = op.shared && op.shared_gate ? op.shared_gate[token_] : 1;
    const auto* outputs = reinterpret_cast<const uint4*>(combine_.outputs + col);
    constexpr int kLoads = 8;  // in flight at once
    float sum[8] = {};
    uint4 shared{};
    for (int first = 0; first < op.top_k; first += kLoads) {
      int rows[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) rows[i] = __shfl_sync(kAllLanes, row_, first + i);
      if (first == 0) await_outputs();
      uint4 packed[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (rows[i] >= 0 && col < width) packed[i] = outputs[int64_t{rows[i]} * (width >> 3)];
      }
      if (first == 0 && op.shared && col < width)
        shared = *reinterpret_cast<const uint4*>(op.shared + token_ * width + col);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) add(sum, __shfl_sync(kAllLanes, weight_, first + i), packed[i]);
    }
    if (op.shared) add(sum, gate, shared);
    uint4 rounded;
    store_bf16x8(reinterpret_cast<bf16*>(&rounded), sum);
    if (col < width) *reinterpret_cast<uint4*>(op.y + token_ * width + col) = rounded;
    return rounded;
  }

 private:
  __device__ __forceinline__ static void add(float (&sum)[8], float weight, uint4 packed) {
    float values[8];
    load_bf16x8(reinterpret_cast<const bf16*>(&packed), values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] = fmaf(weight, values[i], sum[i]);
  }

  const CombineOp& combine_;
  int64_t token_;
  int row_;
  float weight_;
};

// One warp sums kPieceColumns of a token.
__device__ __forceinline__ void combine_piece(const CombineOp& combine, int piece) {
  const int pieces = ceil_div(combine.experts.down.rows, CombineOp::kPieceColumns);
  TokenSum(combine, piece / pieces)
      .store(piece % pieces * CombineOp::kPieceColumns + WarpTeam::rank() * 8, [] {});
}

}  // namespace expertly::gpu
