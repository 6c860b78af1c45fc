// How attention's work is dealt out to thread blocks.
#pragma once

#include "ops/attention_op.h"

namespace expertly::gpu {

// Some query rows of one sequence, which has `group` rows for each token. A spare tile has no rows.
struct QueryTile {
  int sequence, first_token, first_row, rows;

  // Allowing each prompt one spare tile gives its first tile without a prefix sum.
  EX_HD static int prefill_tiles(const Batch& batch, int group, int max_rows) {
    return (batch.tokens - batch.decoding) * group / max_rows + batch.sequences - batch.decoding;
  }

  // Tiles count from the last, so that those with the most keys in a prompt start first.
  EX_HD static QueryTile of_prefill(const Batch& batch, int group, int max_rows, int index) {
    const auto first_tile = [&](int s) {
      return (batch.token_starts[s] - batch.decoding) * group / max_rows + s - batch.decoding;
    };
    const int tile = prefill_tiles(batch, group, max_rows) - 1 - index;
    int sequence = batch.decoding;
    for (int end = batch.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_tile(middle) <= tile ? sequence : end) = middle;
    }
    const int first_token = batch.token_starts[sequence];
    const int first_row = (tile - first_tile(sequence)) * max_rows;
    const int rows_left = (batch.token_starts[sequence + 1] - first_token) * group - first_row;
    return {sequence, first_token, first_row, max(min(rows_left, max_rows), 0)};
  }

  EX_HD static QueryTile of_decoding(int group, int max_rows, int index) {
    const int each = ceil_div(group, max_rows);
    const int first_row = index % each * max_rows;
    return {index / each, index / each, first_row, min(group - first_row, max_rows)};
  }
};

// Split-KV, as in FlashDecoding, but dealt round-robin: keys come in KV tiles of a fixed size, and tile j
// belongs to split j mod the number of splits. Each split has a softmax of its own, and they are merged in
// order. So as long as their number is fixed, a token's bits are the same whether one thread block takes them
// in turn or each has its own.
struct KvSplits {
  static constexpr int kMax = 128;

  int min_splits = 1, max_splits = 1;
  int run = 1;         // above the minimum, a sequence gets one split for this many KV tiles
  bool apart = false;  // each split has its own thread block

  static KvSplits exactly(int count, bool apart = false) { return {count, count, 1, apart}; }

  // Enough splits to fill a GPU that holds `resident` thread blocks at once. Batch invariance fixes their
  // number at `invariant` instead.
  static KvSplits for_decoding(const AttentionOp& op, int tiles, int resident, int invariant) {
    const int affordable = min(max_blocks(resident, invariant) / tiles, kMax);
    if (op.batch_invariant) return exactly(invariant, affordable >= invariant);
    // The merge kernels load 32 splits in one round, or 64 with MLA's projection (attention_merge.cu). More
    // would cost a second round, which only a long context repays.
    const int usual = op.value_column == 0 ? 64 : 32;
    const int filling = max(min(resident / tiles, op.batch.has_long_context ? kMax : usual), 1);
    if (op.window > 0) return exactly(min(filling, ceil_div(op.window, 128)), filling > 1 && op.window > 128);
    // One long sequence among short ones may have more than its even share of the GPU.
    const int max_splits = op.batch.skewed ? max(affordable, filling) : filling;
    // An MLA split's results are 16 rows of 512 floats, about the bytes of a KV tile, so short sequences get
    // fewer.
    const int min_splits = op.value_column == 0 ? min(filling, max(usual / tiles, 16)) : filling;
    return {min_splits, max_splits, min_splits < filling ? 4 : 32, max_splits > 1};
  }

  // Bounds the grid, and so the scratch. Invariant splits are apart while the tiles alone would fill at most
  // a third of the GPU.
  static constexpr int max_blocks(int resident, int invariant) { return resident * invariant / 3; }
};

// The KV tiles that some tokens see, dealt into the splits that are not empty. Split s has the tiles
// start(s), start(s) + splits, and so on.
struct KeyWalk {
  int first, end, splits, offset;

  EX_HD KeyWalk(const KvSplits& rule, int kv_tile_keys, int window, int first_position, int last_position)
      : first(window > 0 ? max(first_position + 1 - window, 0) / kv_tile_keys : 0),
        end(last_position / kv_tile_keys + 1) {
    const int all = max(min((end - first) / rule.run, rule.max_splits), rule.min_splits);
    splits = min(all, end - first);
    offset = (all - first % all) % all;
    if (offset >= splits) offset = 0;
  }

  EX_HD int start(int split) const { return first + offset + split - (offset + split < splits ? 0 : splits); }
  EX_HD bool has_last_kv_tile(int split) const { return (end - 1 - start(split)) % splits == 0; }
};

}  // namespace expertly::gpu
