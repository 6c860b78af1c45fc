// How attention's work is dealt out to thread blocks.
#pragma once

#include "ops/attention_op.h"

namespace expertly::gpu {

// Some rows of one sequence, which has `group` rows for each token. A spare tile has none.
struct QueryTile {
  int sequence, first_token, first_row, rows;

  // Allowing each prompt one spare tile gives its first tile without a prefix sum.
  EX_HD static int prompt_tiles(const Batch& batch, int group, int most_rows) {
    return (batch.tokens - batch.decoding) * group / most_rows + batch.sequences - batch.decoding;
  }

  // They count from the last, so that a prompt's longest comes first.
  EX_HD static QueryTile of_prompts(const Batch& batch, int group, int most_rows, int index) {
    const auto first_tile = [&](int s) {
      return (batch.token_starts[s] - batch.decoding) * group / most_rows + s - batch.decoding;
    };
    const int tile = prompt_tiles(batch, group, most_rows) - 1 - index;
    int sequence = batch.decoding;
    for (int end = batch.sequences; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_tile(middle) <= tile ? sequence : end) = middle;
    }
    const int first_token = batch.token_starts[sequence];
    const int first_row = (tile - first_tile(sequence)) * most_rows;
    const int rows_left = (batch.token_starts[sequence + 1] - first_token) * group - first_row;
    return {sequence, first_token, first_row, max(min(rows_left, most_rows), 0)};
  }

  EX_HD static QueryTile of_decoding(int group, int most_rows, int index) {
    const int each = ceil_div(group, most_rows);
    const int first_row = index % each * most_rows;
    return {index / each, index / each, first_row, min(group - first_row, most_rows)};
  }
};

// Keys come in steps of a fixed size, and step j belongs to strand j mod the number of strands. Each strand
// has a softmax of its own, and they are merged in order. So as long as their number is fixed, a token's bits
// are the same whether one thread block takes them in turn or each has its own.
struct Strands {
  static constexpr int kMax = 128;

  int least = 1, most = 1;
  int run = 1;         // beyond the least, a sequence has a strand for this many steps
  bool apart = false;  // each has its own thread block

  static Strands exactly(int count, bool apart = false) { return {count, count, 1, apart}; }

  // On a GPU that holds `resident` thread blocks at once. Batch invariance would fix their number at
  // `invariant`.
  static Strands for_decoding(const AttentionOp& op, int tiles, int resident, int invariant) {
    const int affordable = min(most_blocks(resident, invariant) / tiles, kMax);
    if (op.batch_invariant) return exactly(invariant, affordable >= invariant);
    // A merge takes about this many at a time, so short sequences are better off with no more.
    const int usual = op.value_column == 0 ? 64 : 32;
    const int filling = max(min(resident / tiles, op.batch.has_long_context ? kMax : usual), 1);
    if (op.window > 0) return exactly(min(filling, ceil_div(op.window, 128)), filling > 1 && op.window > 128);
    const int most = op.batch.skewed ? max(affordable, filling) : filling;
    // The wide results of MLA cost as much to store as a step does to read.
    const int least = op.value_column == 0 ? min(filling, max(usual / tiles, 16)) : filling;
    return {least, most, least < filling ? 4 : 32, most > 1};
  }

  static constexpr int most_blocks(int resident, int invariant) { return resident * invariant / 3; }
};

// The steps that some tokens see, as the strands that are not empty. Strand s has the steps start(s),
// start(s) + strands, and so on.
struct KeyWalk {
  int first, end, strands, offset;

  EX_HD KeyWalk(const Strands& rule, int step_keys, int window, int first_position, int last_position)
      : first(window > 0 ? max(first_position + 1 - window, 0) / step_keys : 0),
        end(last_position / step_keys + 1) {
    const int all = max(min((end - first) / rule.run, rule.most), rule.least);
    strands = min(all, end - first);
    offset = (all - first % all) % all;
    if (offset >= strands) offset = 0;
  }

  EX_HD int start(int strand) const {
    return first + offset + strand - (offset + strand < strands ? 0 : strands);
  }
  EX_HD bool has_last_step(int strand) const { return (end - 1 - start(strand)) % strands == 0; }
};

}  // namespace expertly::gpu
