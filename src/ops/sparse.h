// Sparse attention, in four operations. A sequence's tokens come in blocks of one or more, and each finished
// block has an entry in a cache. HeadsOp and PoolOp make those entries, SelectOp chooses each token's best,
// and SparseAttentionOp attends to them, or to their tokens.
//
// In all four, a token's bits depend on its own sequence alone. The exception is attention without
// batch_invariant.
#pragma once

#include "ops/attention_op.h"

namespace expertly {

// The sequence of a batch that has this token.
EX_HD int sequence_of(const Batch& batch, int token) {
  if (token < batch.decoding) return token;
  int sequence = batch.decoding;
  for (int end = batch.sequences; end - sequence > 1;) {
    const int middle = (sequence + end) / 2;
    (batch.token_starts[middle] <= token ? sequence : end) = middle;
  }
  return sequence;
}

EX_HD const int* block_table_of(const Batch& batch, int token) {
  return batch.pages + batch.page_starts[sequence_of(batch, token)];
}

// An entry for each block of tokens, in the page of the block's last token. So a page depends on no later
// token and can be shared, and a block that held a rejected draft is made again when its last token is.
struct BlockCache {
  Batch batch{};
  void* data = nullptr;
  int width = 0;
  int block_bits = 0;  // a block has 2 to the power of this many tokens

  // These two are as in KvCache. Only the entries that attention reads can be FP8.
  DType dtype = DType::bf16;
  int split = 0;

  EX_HD bool is_fp8() const { return size_of(dtype) == 1; }
  EX_HD int block() const { return 1 << block_bits; }
  EX_HD int finished_blocks(int token) const { return (batch.positions[token] + 1) >> block_bits; }

  EX_HD int row_in(int page, int last_position) const {
    return page * entries_in_page(block()) + ((last_position & (kPageTokens - 1)) >> block_bits);
  }
  EX_HD int last_position(int index) const { return ((index + 1) << block_bits) - 1; }
  EX_HD int row(const int* table, int index) const {
    return row_in(table[last_position(index) / kPageTokens], last_position(index));
  }
  EX_HD bf16* entry(int row) const { return static_cast<bf16*>(data) + int64_t{row} * width; }

  // A page has its entries' codes, and then their scales.
  EX_HD Fp8Entry fp8_entry(int row) const {
    static_assert(kPageTokens == 1 << 6);
    const int bits = max(6 - block_bits, 0), own = row & ((1 << bits) - 1);
    uint8_t* page = static_cast<uint8_t*>(data) + (row >> bits) * bytes_of_page(DType::u8, width, 1 << bits);
    return {page + own * width, reinterpret_cast<bf16*>(page + (width << bits)) + 2 * own, width, split};
  }
};

// What is done to a head: a norm, and then a rotation.
struct HeadRule {
  enum class Norm : uint8_t { none, rms, layer };

  Norm norm = Norm::none;
  const float* weight = nullptr;  // both may be null
  const float* bias = nullptr;
  float eps = 0;
  Rope rope{};
  int rotary_column = 0;  // the first that rotates
  bool backwards = false;
};

// Applies a rule to each head of each token. Heads have no gaps between them, and y may be x.
struct HeadsOp {
  HeadRule rule{};
  int tokens = 0, heads = 0, width = 0;
  const int* positions = nullptr;
  const bf16* x = nullptr;
  int64_t x_stride = 0;
  bf16* y = nullptr;
  int64_t y_stride = 0;
  const int* y_rows = nullptr;  // if given, token t is this row of y, such as its cache slot

  // If it is FP8, the results are also rounded into this cache, at each token's slot.
  KvCache cache{};
  const int* cache_slots = nullptr;
};

// Makes the entry of each block that the step finishes: an average of its tokens' values, channel by channel,
// and then the rule, at the position of its first token.
struct PoolOp {
  BlockCache tokens;  // their values and then, with a bias, as many gates. Its blocks are single tokens
  BlockCache blocks;
  const float* bias = nullptr;  // [block, values]. If given, the weights are the softmax of gate + bias
  // The values are twice as wide as an entry. Their first half goes to the next block, and the second to
  // this.
  bool overlaps = false;
  HeadRule rule{};
  bf16* staged = nullptr;  // [tokens, blocks.width]: where entries wait to become FP8

  EX_HD int values() const { return blocks.width * (overlaps ? 2 : 1); }
};

// Chooses for each token the finished blocks with the highest scores, exactly, and of equal ones the earlier.
// A score is the sum over heads of weight * max(query . key, 0).
struct SelectOp {
  // Scores are kept for as many tokens at a time as fit in this.
  static constexpr size_t kMaxScoreBytes = size_t{512} << 20;

  BlockCache keys;
  int heads = 0;
  int budget = 0;
  const bf16* queries = nullptr;  // [tokens, heads, keys.width]
  int64_t query_stride = 0;
  const bf16* weights = nullptr;  // [tokens, heads], or null for ones
  int64_t weight_stride = 0;
  int* chosen = nullptr;  // [tokens, budget], rising. A token with fewer blocks leaves the rest unwritten
  size_t score_bytes = kMaxScoreBytes;
};

// Which blocks each token sees.
struct Selection {
  const int* chosen = nullptr;  // as SelectOp leaves them, or null for all that are finished
  int budget = 0;
  int block_bits = 0;
};

// Attention over a list of keys, which is one of:
//  - the tokens of the selected blocks, and then those of the unfinished one;
//  - with a window: the selected entries of `pooled`, if it has any, and then the window's tokens.
struct SparseAttentionOp {
  AttentionOp attention;
  Selection selection{};
  BlockCache pooled{};  // with the dtype and the split of the attention's cache

  // It takes only these of the batch's tokens, if `tokens` is positive. Queries and y start with the first.
  int first_token = 0, tokens = 0;

  EX_HD int token_count() const { return tokens > 0 ? tokens : attention.batch.tokens; }

  // No token's list is longer.
  int most_keys() const {
    const int blocks = attention.batch.max_length >> selection.block_bits;
    const int selected = selection.chosen ? min(selection.budget, blocks) : blocks;
    if (attention.window == 0) return ((selected + 1) << selection.block_bits) - 1;
    return (pooled.width > 0 ? selected : 0) + min(attention.window, attention.batch.max_length);
  }
};

}  // namespace expertly
