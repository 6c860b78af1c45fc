// The tile scheduler of the grouped GEMMs. A tile is a few of one expert's tokens by a few of its rows.
#pragma once

#include "core/common.h"
#ifdef __CUDACC__
#include "backends/ptx/memory.cuh"
#endif

namespace expertly::gpu {

// Neighbouring token tiles of one expert. Within a band, token tiles change fastest, so the
// blocks that run at one time share a few weight tiles and a few token tiles in L2.
struct alignas(16) Band {
  static constexpr int kTokens = 2048;  // at most; a multiple of every tile's

  int expert, first_token, tokens;
  int first_token_tile;  // counted over all experts

  // The band that holds an expert's token tile `index`, given the band of all its tokens.
  EX_HD Band containing(int index, int tile_tokens) const {
    const int skipped = index * tile_tokens / kTokens * kTokens;
    return {expert, first_token + skipped, min(tokens - skipped, kTokens),
            first_token_tile + skipped / tile_tokens};
  }
};

// Which rows go to which expert: a table from sort_by_expert or, for a single token, just its ids. Its top-k
// choices are then the rows, and need no sorting.
struct RoutedRows {
  Band* bands = nullptr;  // one entry for each token tile
  int* token_tiles = nullptr;
  int* claimed = nullptr;  // a counter at zero, with which a GEMM may hand out its tiles
  const int* ids = nullptr;

  EX_HD bool given() const { return bands || ids; }
};

struct Tile {
  int expert, first_token, tokens;
  int row_tile, token_tile;
};

struct Schedule {
  RoutedRows routed;  // with none, every expert takes all `tokens`
  int tokens;
  int experts;
  int row_tiles;
  int tile_tokens;
  int token_multiple;  // a tile costs as much as its tokens rounded up to this

  EX_HD int token_tiles() const {
    return routed.ids     ? tokens
           : routed.bands ? read(routed.token_tiles)
                          : experts * ceil_div(tokens, tile_tokens);
  }
  EX_HD int tiles() const { return row_tiles * token_tiles(); }

  // An upper bound for the host, which cannot read the sort's table.
  int max_token_tiles() const {
    return routed.bands ? min(tokens, tokens / tile_tokens + experts) : token_tiles();
  }

  EX_HD Band band_of(int index) const {
    const int token_tile = index / row_tiles;
    if (routed.ids) return {read(routed.ids + token_tile), token_tile, 1, token_tile};
    if (routed.bands) {
      const Band& band = routed.bands[token_tile];
      return {read(&band.expert), read(&band.first_token), read(&band.tokens), read(&band.first_token_tile)};
    }
    const int each = ceil_div(tokens, tile_tokens);
    const int expert = token_tile / each;
    return Band{expert, 0, tokens, expert * each}.containing(token_tile % each, tile_tokens);
  }

  EX_HD Tile tile(int index, const Band& band) const {
    const int token_tiles = ceil_div(band.tokens, tile_tokens);
    const int within = index - band.first_token_tile * row_tiles;
    const int share = round_up(ceil_div(band.tokens, token_tiles), token_multiple);
    const int skipped = within % token_tiles * share;
    // An id out of range runs as some other expert, and the sum leaves its row out.
    return {min(max(band.expert, 0), experts - 1), band.first_token + skipped,
            min(share, band.tokens - skipped), within / token_tiles,
            band.first_token_tile + within % token_tiles};
  }

  EX_HD Tile first_tile_of(int token_tile) const {
    const Band band = band_of(token_tile * row_tiles);
    return tile(band.first_token_tile * (row_tiles - 1) + token_tile, band);
  }

  // The fewest blocks that finish in as many waves as all of them would, so that no wave is thin.
  EX_HD static int busy_blocks(int tiles, int blocks) {
    return tiles > 0 ? ceil_div(tiles, ceil_div(tiles, blocks)) : 0;
  }

 private:
  // A kernel that starts early could find an earlier layer's table in L1.
  EX_HD static int read(const int* address) {
#ifdef __CUDA_ARCH__
    return ptx::load_past_l1(address);
#else
    return *address;
#endif
  }
};

}  // namespace expertly::gpu
