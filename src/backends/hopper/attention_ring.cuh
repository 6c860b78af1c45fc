// The prefill attention kernel's shared memory, and the producer thread that fills it.
//
// A tile is some tokens of one prompt, with all the query heads of one KV head as its rows. A KV tile is one
// or two pages. Everything lies in blocks of 64 columns, which are 128-byte rows under the 128-byte swizzle.
//
// Two thread blocks may work as a cluster, on neighbouring tiles. Each then fetches one page of a KV tile for
// both, which halves their reads of L2.
#pragma once

#include "backends/cuda/attention_plan.h"
#include "backends/hopper/pipeline.cuh"
#include "backends/ptx/tma.cuh"

namespace expertly::hopper {

constexpr int kBlockColumns = 64;
constexpr int kRowBytes = sizeof(bf16) * kBlockColumns;

struct PrefillParams {
  CUtensorMap queries, cache;            // [token, head, column] and [page and head, key, column]
  CUtensorMap own_queries, own_entries;  // only for expanded MLA
  AttentionOp op;                        // for expanded MLA, the absorbed op with the expanded y
  int first_head, kv_heads, group;
  int tile_tokens;
  int section_heads, section_tiles;  // a section is as many KV heads as L2 holds
  int cluster;                       // thread blocks: 1 or 2
  int* claimed;
  uint8_t* codes;  // if given, the outputs go here in FP8, and not to y
  float* scales;
};

struct PrefillTile {
  int first_token, tokens;  // a tile with no tokens ends the work
  int first_position;
  int first_head;
  int first_page, kv_tiles;

  __device__ int keys() const { return first_position + tokens; }

  // Cache slots past the tile's keys may hold NaN, which no mask could keep out of the sums. So the last page
  // is fetched from this many rows before its start: zeros arrive first, and those slots not at all.
  __device__ int shift(int page) const {
    return ::min(::max((page + 1) * kPageTokens - keys(), 0), kPageTokens);
  }
};

template <int kKey, int kValue>
struct PrefillRing {
  static constexpr bool kExpanded = kKey > kValue;  // the last block of a key is then the shared, rotary one
  static constexpr int kKeyBlocks = kKey / kBlockColumns;
  static constexpr int kValueBlocks = kValue / kBlockColumns;
  static constexpr int kGroups = kKey > 64 ? 2 : 3;  // narrow heads leave more to exponentiate
  static constexpr int kRows = 64 * kGroups;
  // The sums of heads of 256 take 128 registers, which leaves room for only one page's scores.
  static constexpr int kKvTilePages = kValue > 128 ? 1 : 2;
  static constexpr int kKvTileKeys = kKvTilePages * kPageTokens;
  static constexpr int kStages = kKey > 128 ? 2 : 3;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 160;

  // Queries stay in registers where those have room. The next tile's can then arrive early.
  static constexpr bool kHoldsQueries = kKey == 128;
  static constexpr bool kMayCluster = kKey == 128;

  struct Handover {
    Barrier full, empty;
  };

  uint8_t queries[kKeyBlocks][kRows][kRowBytes];
  uint8_t keys[kStages][kKeyBlocks][kKvTileKeys][kRowBytes];
  uint8_t values[kStages][kValueBlocks][kKvTileKeys][kRowBytes];
  Handover of_queries, of_keys[kStages], of_values[kStages];
  PrefillTile tile;  // comes and goes with the queries

  __device__ void init(int cluster) {
    const auto init_one = [](Handover& handover, int blocks) {
      handover.full.init(1);
      handover.empty.init(4 * kGroups * blocks);
    };
    init_one(of_queries, 1);
    for (Handover& handover : of_keys) init_one(handover, cluster);
    for (Handover& handover : of_values) init_one(handover, cluster);
    cuda::ptx::fence_proxy_async();
    if (cluster > 1) ptx::fence_mbarrier_init();
  }

  // A consumer warp gives a stage of keys or values back to every producer that writes to it.
  __device__ static void release(Handover& stage, int cluster, int lane) {
    if constexpr (kMayCluster) {
      stage.empty.arrive_in_cluster(cluster, lane);
    } else {
      stage.empty.arrive_as_warp(lane);
    }
  }
};

// The producer. It waits, with a limit, for every stage to come back, which bounds the consumers' waits too.
template <class Ring>
class PrefillProducer {
 public:
  __device__ PrefillProducer(const PrefillParams& params, Ring& ring) : params_(params), ring_(ring) {}

  __device__ void run() {
    const int tiles = params_.kv_heads / params_.section_heads * params_.section_tiles;
    // A cluster's blocks must agree on their tiles, so those are dealt out, to and fro, and not queued.
    const int takers = static_cast<int>(gridDim.x) / params_.cluster;
    for (int index = static_cast<int>(blockIdx.x) / params_.cluster; index < tiles;) {
      load_tile(index);
      index =
          clustered() ? index + 2 * (takers - index % takers) - 1 : takers + atomicAdd(params_.claimed, 1);
    }
    announce({}, 0);
    for (int i = 0; i < Ring::kStages; ++i, keys_.advance(), values_.advance()) {
      ring_.of_keys[keys_.stage].empty.wait_or_trap(keys_.parity ^ 1);
      ring_.of_values[values_.stage].empty.wait_or_trap(values_.parity ^ 1);
    }
  }

 private:
  // A page's index in the cache's map and in the expanded entries' map.
  struct Page {
    int cached, own, first_row;
    bool shared;  // with the other block of the cluster
  };

  __device__ bool clustered() const { return Ring::kMayCluster && params_.cluster > 1; }
  __device__ static int rank_in_pair() { return static_cast<int>(blockIdx.x % 2); }

  __device__ void load_tile(int index) {
    const Batch& batch = params_.op.batch;
    const int in_section = index % params_.section_tiles;
    const auto found = gpu::QueryTile::of_prefill(batch, 1, params_.cluster * params_.tile_tokens,
                                                  in_section / params_.section_heads);
    if (found.rows == 0) return;
    kv_head_ = index / params_.section_tiles * params_.section_heads + in_section % params_.section_heads;
    page_start_ = batch.page_starts[found.sequence];
    if constexpr (Ring::kExpanded) own_start_ = page_start_ - batch.page_starts[batch.decoding];

    tile_.first_token = found.first_token + found.first_row;
    tile_.tokens = found.rows;
    tile_.first_position = batch.positions[tile_.first_token];
    tile_.first_head = params_.first_head + kv_head_ * params_.group;
    const gpu::KeyWalk pages({}, kPageTokens, params_.op.window, tile_.first_position, tile_.keys() - 1);
    tile_.first_page = pages.first;
    tile_.kv_tiles = ceil_div(pages.end - pages.first, Ring::kKvTilePages);
    if (clustered()) take_half();

    // Values are used an iteration later than their keys.
    load_keys(0);
    load_queries();
#pragma unroll 1
    for (int kv_tile = 1; kv_tile <= tile_.kv_tiles; ++kv_tile) {
      if (kv_tile < tile_.kv_tiles) load_keys(kv_tile);
      load_values(kv_tile - 1);
    }
  }

  // Cuts the cluster's tile down to this block's. If it is short, both blocks write the same outputs. Both
  // keep all its KV tiles, so that their rings stay in step; they share those that neither shifts.
  __device__ void take_half() {
    const int first_half = ::min(tile_.tokens, params_.tile_tokens);
    shared_kv_tiles_ = (tile_.first_position + first_half) / Ring::kKvTileKeys;
    const int skipped = tile_.tokens > first_half ? rank_in_pair() * first_half : 0;
    tile_.first_token += skipped;
    tile_.first_position += skipped;
    tile_.tokens = ::min(tile_.tokens - skipped, first_half);
  }

  // Looks a page up in the block table. A KV tile's second page may not exist: it is then the first again,
  // shifted out of sight.
  __device__ Page find_page(int kv_tile, int in_tile) const {
    const int wanted = tile_.first_page + Ring::kKvTilePages * kv_tile + in_tile;
    const int page = ::min(wanted, (tile_.keys() - 1) / kPageTokens);
    const int cached = params_.op.batch.pages[page_start_ + page];
    return {Ring::kExpanded ? cached : cached * params_.kv_heads + kv_head_, own_start_ + page,
            -tile_.shift(wanted), Ring::kMayCluster && kv_tile < shared_kv_tiles_};
  }

  __device__ static void fetch_box(void* to, const CUtensorMap& map, int x, int y, int z, Barrier& full) {
    ptx::tma_load_3d(ptx::shared_address(to), map, x, y, z, ptx::shared_address(&full));
  }

  __device__ void fetch_cached(void* to, int column, const Page& page, Barrier& full) const {
    if (!page.shared) return fetch_box(to, params_.cache, column, page.first_row, page.cached, full);
    ptx::tma_load_3d_for_pair(ptx::shared_address(to), params_.cache, column, page.first_row, page.cached,
                              ptx::shared_address(&full));
  }

  __device__ int own_column(int block) const {
    return (2 * Ring::kValueBlocks * kv_head_ + block) * kBlockColumns;
  }

  __device__ void announce(const PrefillTile& tile, int bytes) {
    ring_.of_queries.empty.wait_or_trap(queries_.parity ^ 1);
    queries_.advance();
    ring_.tile = tile;
    ring_.of_queries.full.arrive_expecting(bytes);
  }

  // Rows past the tile's hold other tokens, or what they held before. They feed only sums that nobody stores.
  __device__ void load_queries() {
    announce(tile_, Ring::kKeyBlocks * params_.tile_tokens * params_.group * kRowBytes);
#pragma unroll
    for (int block = 0; block < Ring::kKeyBlocks; ++block) {
      const bool own = Ring::kExpanded && block < Ring::kValueBlocks;
      const int column = Ring::kExpanded && !own ? params_.op.value_width : block * kBlockColumns;
      fetch_box(ring_.queries[block], own ? params_.own_queries : params_.queries, column, tile_.first_head,
                tile_.first_token, ring_.of_queries.full);
    }
  }

  // Calls fetch(page, first key in the stage, full barrier) for each page, once the stage is free.
  template <class Fetch>
  __device__ void fill(typename Ring::Handover& stage, uint32_t parity, int bytes, int kv_tile,
                       const Fetch& fetch) const {
    Page pages[Ring::kKvTilePages];
#pragma unroll
    for (int i = 0; i < Ring::kKvTilePages; ++i) pages[i] = find_page(kv_tile, i);
    stage.empty.wait_or_trap(parity ^ 1);
    stage.full.arrive_expecting(bytes);
#pragma unroll
    for (int i = 0; i < Ring::kKvTilePages; ++i) {
      if (!pages[i].shared || i == rank_in_pair()) fetch(pages[i], i * kPageTokens, stage.full);
    }
  }

  __device__ void load_keys(int kv_tile) {
    auto& to = ring_.keys[keys_.stage];
    fill(ring_.of_keys[keys_.stage], keys_.parity, sizeof to, kv_tile,
         [&](const Page& page, int key, Barrier& full) {
#pragma unroll
           for (int block = 0; block < Ring::kKeyBlocks; ++block) {
             if (Ring::kExpanded && block < Ring::kValueBlocks) {
               fetch_box(to[block][key], params_.own_entries, own_column(block), page.first_row, page.own,
                         full);
             } else {
               const int column = Ring::kExpanded ? params_.op.value_width : block * kBlockColumns;
               fetch_cached(to[block][key], column, page, full);
             }
           }
         });
    keys_.advance();
  }

  __device__ void load_values(int kv_tile) {
    auto& to = ring_.values[values_.stage];
    fill(ring_.of_values[values_.stage], values_.parity, sizeof to, kv_tile,
         [&](const Page& page, int key, Barrier& full) {
#pragma unroll
           for (int block = 0; block < Ring::kValueBlocks; ++block) {
             const int in_entry = Ring::kValueBlocks + block;
             if constexpr (Ring::kExpanded) {
               fetch_box(to[block][key], params_.own_entries, own_column(in_entry), page.first_row, page.own,
                         full);
             } else {
               fetch_cached(to[block][key], in_entry * kBlockColumns, page, full);
             }
           }
         });
    values_.advance();
  }

  const PrefillParams& params_;
  Ring& ring_;
  Cursor<1> queries_;
  Cursor<Ring::kStages> keys_, values_;
  PrefillTile tile_{};
  int kv_head_ = 0, page_start_ = 0, own_start_ = 0, shared_kv_tiles_ = 0;
};

}  // namespace expertly::hopper
