// An indexer's scores, on mma.sync. A warp keeps a few tokens' queries in registers, and keys stream past.
#include "backends/cuda/select_scores.cuh"
#include "backends/ptx/mma.cuh"

namespace expertly::gpu::scores {
namespace {

// A prompt's keys go straight to registers, a tile ahead, and their pages are looked up two ahead.
template <int kWidth>
class CachedKeys {
 public:
  __device__ explicit CachedKeys(const Tiles& tiles) : tiles_(tiles) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      pages_[half] = tiles.page_of(tiles.first + fragment_row() + 8 * half);
  }

  __device__ void start() { fetch(tiles_.first); }

  __device__ KeyPair<kWidth> take(int first) {
    const KeyPair<kWidth> pair = next_;
    fetch(first + tiles_.step);
    return pair;
  }

 private:
  __device__ void fetch(int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first + fragment_row() + 8 * half;
      next_.keys[half].load(tiles_.keys.entry(tiles_.row_of(pages_[half], key)), tiles_.keys.width);
      pages_[half] = tiles_.page_of(key + tiles_.step);
    }
  }

  Tiles tiles_;
  KeyPair<kWidth> next_;
  int pages_[2];
};

// Scores up to kTokenCount tokens of one sequence, whose heads come in tiles of 8.
template <int kKeyWidth, int kHeadTiles, int kTokenCount>
class Scorer {
 public:
  static constexpr int kWidth = kKeyWidth, kTokens = kTokenCount;

  __device__ Scorer(const SelectRound& round, int first, int end) : round_(round), first_(first), end_(end) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const int own = ::min(first + token, end - 1);
      const HeadWeights weights(round.op, own);
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) queries_[token][tile].load_query(round.op, own, 8 * tile);
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) weights_[token][tile] = weights.pair(8 * tile);
    }
  }

  template <bool kDecodes>
  __device__ void score(const KeyPair<kWidth>& pair, int first_key) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (first_ + token >= end_) break;
      Totals totals;
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) {
        float products[4] = {};
#pragma unroll
        for (int step = 0; step < kWidth / 16; ++step) {
          const uint4 query = queries_[token][tile].runs[step / 2];
          uint32_t keys[4];
          pair.operand(keys, step);
          ptx::mma_bf16(products, keys, step % 2 == 0 ? query.x : query.z, step % 2 == 0 ? query.y : query.w);
        }
        totals.add(products, weights_[token][tile]);
      }
      const uint32_t own = totals.store(round_.scores_of(first_ + token) + first_key);
      if constexpr (kDecodes) {
        const uint32_t greatest = __reduce_max_sync(kAllLanes, own);
        if (WarpTeam::rank() == 0) round_.maxima_of(first_ + token)[first_key / kTileKeys] = greatest;
      }
    }
  }

 private:
  const SelectRound& round_;
  int first_, end_;
  Fragment<kWidth> queries_[kTokens][kHeadTiles];
  float2 weights_[kTokens][kHeadTiles];
};

// A warp's work for one group of tokens. deal(tiles) gives it its share of a sequence's keys, and
// keys_of(tiles) makes their source.
template <class Scorer, bool kDecodes, class Deal, class KeysOf>
__device__ __forceinline__ void score_group(const SelectRound& round, int group, int group_tokens,
                                            const Deal& deal, const KeysOf& keys_of) {
  const BlockCache& cache = round.op.keys;
  const int start = round.first_token + group * group_tokens;
  const int stop = ::min(start + group_tokens, round.first_token + round.tokens);
#pragma unroll 1
  for (int first = start, end = start; first < stop; first = end) {
    // Tokens `first` to `end` share a block table.
    Tiles tiles{cache, block_table_of(cache.batch, first), 0, 0, 0};
    do {
      tiles.end = ::max(tiles.end, cache.finished_blocks(end++));
    } while (end < stop && block_table_of(cache.batch, end) == tiles.table);
    deal(tiles);
    if (tiles.end <= round.op.budget || tiles.first >= tiles.end) continue;

    auto keys = keys_of(tiles);
    grid_dependency_wait();
    if constexpr (kDecodes) launch_dependents();  // only now, as select() promises
    keys.start();
    const Scorer scorer(round, first, end);
#pragma unroll 1
    for (int key = tiles.first; key < tiles.end; key += tiles.step)
      scorer.template score<kDecodes>(keys.take(key), key);
  }
  grid_dependency_wait();  // even with no work, as the next kernel waits for this one alone
}

constexpr int kPromptWarps = 8;

// Neighbouring warps have neighbouring tokens and the same split, so they find their keys in L1.
template <class Scorer>
__global__ void __launch_bounds__(32 * kPromptWarps, 1)
    prompt_kernel(const __grid_constant__ SelectRound round, int splits) {
  launch_dependents();
  const int groups = ceil_div(round.tokens, Scorer::kTokens);
  const int warp = uniform(static_cast<int>(blockIdx.x * kPromptWarps + threadIdx.x / 32));
  if (warp >= groups * splits) return;
  score_group<Scorer, false>(
      round, warp % groups, Scorer::kTokens,
      [&](Tiles& tiles) {
        tiles.first = warp / groups * kTileKeys;
        tiles.step = splits * kTileKeys;
      },
      [](const Tiles& tiles) { return CachedKeys<Scorer::kWidth>(tiles); });
}

template <class Scorer>
constexpr int kDecodeWarps = 1024 / Scorer::kWidth;

template <class Scorer>
__global__ void __launch_bounds__(32 * kDecodeWarps<Scorer>, 1)
    decode_kernel(const __grid_constant__ SelectRound round, int group_tokens, DecodeSplits splits) {
  using Keys = StreamedKeys<Scorer::kWidth>;
  extern __shared__ __align__(128) uint4 score_memory[];
  auto& ring = reinterpret_cast<typename Keys::Ring*>(score_memory)[threadIdx.x / 32];
  score_group<Scorer, true>(
      round, static_cast<int>(blockIdx.x), group_tokens,
      [&](Tiles& tiles) { splits.deal<kDecodeWarps<Scorer>>(tiles); },
      [&](const Tiles& tiles) { return Keys(tiles, ring); });
}

// Two waves of warps. Each first loads as many bytes of queries as four tiles have, so it should have at
// least that many.
template <class Scorer>
void launch_prompts(const SelectRound& round, Stream stream) {
  const int groups = ceil_div(round.tokens, Scorer::kTokens);
  const int filling = max(2 * multiprocessor_count() * kPromptWarps / groups, 1);
  const int splits = static_cast<int>(min<int64_t>(filling, ceil_div(round.keys, 4 * kTileKeys)));
  launch(prompt_kernel<Scorer>, {dim3(ceil_div(groups * splits, kPromptWarps)), 32 * kPromptWarps}, stream,
         round, splits);
}

// Only drafts share their keys.
template <class Scorer>
void launch_decoding(const SelectRound& round, Stream stream) {
  constexpr int kWarps = kDecodeWarps<Scorer>;
  constexpr size_t kBytes = kWarps * sizeof(typename StreamedKeys<Scorer::kWidth>::Ring);
  static_assert(kBytes <= Card::kMinSharedBytes);
  const int group_tokens = round.op.keys.batch.verifies ? Scorer::kTokens : 1;
  const int groups = ceil_div(round.tokens, group_tokens);
  const DecodeSplits splits(round, groups, 1, kWarps);
  launch(decode_kernel<Scorer>,
         {.blocks = dim3(groups, splits.most),
          .threads = 32 * kWarps,
          .shared_bytes = kBytes,
          .shares_sm = true},
         stream, round, group_tokens, splits);
}

template <class Scorer>
void launch_as(const SelectRound& round, Stream stream) {
  round.decodes() ? launch_decoding<Scorer>(round, stream) : launch_prompts<Scorer>(round, stream);
}

}  // namespace
}  // namespace expertly::gpu::scores

void expertly::gpu::score_blocks(const SelectRound& round, Stream stream) {
  using namespace scores;
  if (round.op.keys.width > 128) return launch_as<Scorer<256, 1, 2>>(round, stream);
  if (round.op.heads > 32) return launch_as<Scorer<128, 8, 1>>(round, stream);
  if (round.op.heads > 8) return launch_as<Scorer<128, 4, 2>>(round, stream);
  launch_as<Scorer<128, 1, 4>>(round, stream);
}
