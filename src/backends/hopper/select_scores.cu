// A decoding token's scores on wgmma, for an indexer with so many heads that mma.sync cannot keep up with the
// memory. A thread block is one warpgroup, whose queries wait in shared memory.
#include "backends/hopper/select_scores.h"

#include <cuda/ptx>

#include "backends/cuda/select_scores.cuh"
#include "backends/ptx/wgmma.cuh"

namespace expertly::hopper {
namespace {

using namespace gpu::scores;

constexpr int kWarps = 4, kResident = 2;
constexpr int kWidth = 128, kHeads = 64, kSteps = kWidth / 16;

// A warp's latest scores. Storing each tile among the keys' loads costs a twentieth of the time.
struct HeldScores {
  static constexpr int kTiles = 64;

  alignas(16) uint32_t tiles[kTiles][kTileKeys];

  // Writes out the first `count` tiles, and their maxima. Four lanes take each.
  __device__ void flush(const gpu::SelectRound& round, int token, int first_key, int step, int count) const {
    __syncwarp();
#pragma unroll 4
    for (int first = 0; first < count; first += 8) {
      const int tile = first + fragment_row(), key = first_key + tile * step;
      const uint4 run = reinterpret_cast<const uint4*>(tiles[tile])[quarter()];
      const uint32_t greatest = gpu::reduce_lanes<4>(::max(::max(run.x, run.y), ::max(run.z, run.w)),
                                                     [](uint32_t a, uint32_t b) { return ::max(a, b); });
      ptx::store16(round.scores_of(token) + key + 4 * quarter(), run, tile < count);
      if (tile < count && quarter() == 0)
        round.maxima_of(token)[static_cast<uint32_t>(key) / kTileKeys] = greatest;
    }
    __syncwarp();
  }
};

struct Shared {
  // The B operand, in pieces of 16 bytes. A piece has one word of each quarter's run, so that the columns
  // pair up with a KeyPair's.
  uint32_t queries[2 * kSteps][kHeads][4];
  StreamedKeys<kWidth>::Ring rings[kWarps];
  HeldScores held[kWarps];

  // Of the 8 heads from this one.
  __device__ void store_query(const Fragment<kWidth>& query, int head) {
#pragma unroll
    for (int i = 0; i < kWidth / 32; ++i) {
      const uint32_t words[4] = {query.runs[i].x, query.runs[i].y, query.runs[i].z, query.runs[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) queries[4 * i + j][head + fragment_row()][quarter()] = words[j];
    }
  }
};

// A third block must not fit: blocks that start early would crowd onto the first SMs that are free. The rest
// of the SM's shared memory and half of its registers are left for the kernel that chooses.
constexpr size_t kSharedBytes = max<size_t>(sizeof(Shared), gpu::kMaxSharedBytes / (kResident + 1));

__device__ __forceinline__ Totals score(const KeyPair<kWidth>& pair, const Shared& shared,
                                        const float2 (&weights)[kHeads / 8]) {
  const ptx::InterleavedRows queries(shared.queries, kHeads);
  uint32_t keys[kSteps][4];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) pair.operand(keys[step], step);
  float products[kHeads / 2] = {};
  ptx::pin<4 * kSteps>(keys[0]);
  ptx::wgmma_batch<kHeads>(products, [&] {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      ptx::Wgmma<kHeads>::bf16(products, keys[step], queries.at(2 * step));
  });
  ptx::pin<4 * kSteps>(keys[0]);
  Totals totals;
#pragma unroll
  for (int tile = 0; tile < kHeads / 8; ++tile) totals.add(products + 4 * tile, weights[tile]);
  return totals;
}

__global__ void __launch_bounds__(32 * kWarps, 2 * kResident)
    decode_kernel(const __grid_constant__ gpu::SelectRound round, DecodeSplits splits) {
  extern __shared__ __align__(128) uint4 score_memory[];
  auto& shared = *reinterpret_cast<Shared*>(score_memory);
  const SelectOp& op = round.op;
  const int token = round.first_token + static_cast<int>(blockIdx.x);
  const int warp = gpu::uniform(gpu::BlockTeam::rank() / 32);
  Tiles tiles{op.keys, block_table_of(op.keys.batch, token), 0, 0,
              gpu::uniform(op.keys.finished_blocks(token))};
  splits.deal<kWarps>(tiles);
  // All warps multiply for as long as the first has a tile.
  const int end = tiles.end + warp * kTileKeys;
  if (tiles.end <= op.budget || tiles.first >= end) return gpu::grid_dependency_wait();
  StreamedKeys<kWidth> keys(tiles, shared.rings[warp]);
  gpu::grid_dependency_wait();
  gpu::launch_dependents();  // only now, as select() promises

  // The queries are asked for first, or they would wait behind the keys.
  Fragment<kWidth> queries[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) queries[i].load_query(op, token, 16 * warp + 8 * i);
  const HeadWeights head_weights(op, token);
  keys.start();
  float2 weights[kHeads / 8];
#pragma unroll
  for (int tile = 0; tile < kHeads / 8; ++tile) weights[tile] = head_weights.pair(8 * tile);
#pragma unroll
  for (int i = 0; i < 2; ++i) shared.store_query(queries[i], 16 * warp + 8 * i);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  HeldScores& held = shared.held[warp];
#pragma unroll 1
  for (int key = tiles.first; key < end;) {
    const int first = key;
    int count = 0;
#pragma unroll 1
    for (int i = 0; i < HeldScores::kTiles && key < end; ++i, key += tiles.step) {
      score(keys.take(key), shared, weights).store(held.tiles[i]);
      count += key < tiles.end ? 1 : 0;
    }
    held.flush(round, token, first, tiles.step, count);
  }
}

}  // namespace

void score_blocks(const gpu::SelectRound& round, Stream stream) {
  if (!round.decodes() || round.op.keys.width > kWidth || round.op.heads <= kHeads / 2)
    return gpu::score_blocks(round, stream);
  const DecodeSplits splits(round, round.tokens, kResident, kWarps);
  gpu::launch(decode_kernel,
              {.blocks = dim3(round.tokens, splits.most),
               .threads = 32 * kWarps,
               .shared_bytes = kSharedBytes,
               .shares_sm = true},
              stream, round, splits);
}

}  // namespace expertly::hopper
