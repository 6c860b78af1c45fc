#include "backends/cpu/sparse.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vectorise.h"
#include "core/check.h"
#include "core/parallel.h"
#include "core/team.h"
#include "ops/fp8_cache.h"
#include "ops/sparse_parts.h"

namespace expertly::cpu {
namespace {

constexpr int kRoundTokens = 16;  // whose scores, or whose keys, are in scratch at once
constexpr int kTileKeys = 32;     // one to a lane, so that no sum crosses lanes
constexpr int kTaskKeys = 1024;
constexpr int kTileColumns = 128;
constexpr int kTileHeads = 64;

// In each row of scores.
int64_t score_stride(const SelectOp& op) {
  return round_up(op.keys.batch.max_length >> op.keys.block_bits, kTileKeys);
}

// Scores a tile of blocks from `first` on, in which those from `end` on repeat the one before.
void score_tile(const SelectOp& op, int token, const int* table, int first, int end, uint32_t* keys) {
  using Lanes = std::array<float, kTileKeys>;
  const int width = op.keys.width;
  Lanes scores{};
  for (int first_head = 0; first_head < op.heads; first_head += kTileHeads) {
    const int heads = min(kTileHeads, op.heads - first_head);
    std::array<Lanes, kTileHeads> products;
    std::fill_n(products.begin(), heads, Lanes{});
    for (int first_col = 0; first_col < width; first_col += kTileColumns) {
      const int cols = min(kTileColumns, width - first_col);
      std::array<Lanes, kTileColumns> columns;
      for (int k = 0; k < kTileKeys; ++k) {
        const bf16* key = op.keys.entry(op.keys.row(table, min(first + k, end - 1))) + first_col;
        for (int col = 0; col < cols; ++col) columns[col][k] = static_cast<float>(key[col]);
      }
      for (int h = 0; h < heads; ++h) {
        const bf16* query = op.queries + token * op.query_stride + (first_head + h) * width + first_col;
        Lanes sums = products[h];
        for (int col = 0; col < cols; ++col) {
          for (int k = 0; k < kTileKeys; ++k) sums[k] += static_cast<float>(query[col]) * columns[col][k];
        }
        products[h] = sums;
      }
    }
    for (int h = 0; h < heads; ++h) {
      const float weight =
          op.weights ? static_cast<float>(op.weights[token * op.weight_stride + first_head + h]) : 1;
      for (int k = 0; k < kTileKeys; ++k) scores[k] += weight * max(products[h][k], 0.0F);
    }
  }
  std::ranges::transform(scores, keys + first, score_key);
}

// `spare` has room for as many keys.
void choose(std::span<const uint32_t> keys, uint32_t* spare, int budget, int* chosen) {
  std::ranges::copy(keys, spare);
  std::nth_element(spare, spare + budget - 1, spare + keys.size(), std::greater());
  const uint32_t least = spare[budget - 1];
  auto ties = std::count(spare, spare + budget, least);
  for (int i = 0; i < std::ssize(keys); ++i) {
    if (keys[i] > least || (keys[i] == least && ties-- > 0)) *chosen++ = i;
  }
}

// Dense attention over a copy of some tokens' keys, in which each token is a sequence of its own.
struct Gathered {
  int pages_each;
  int *positions, *token_starts, *page_starts, *pages;
  AttentionOp dense;

  Gathered(Carver& scratch, const SparseAttentionOp& op)
      : pages_each(ceil_div(op.most_keys(), kPageTokens)),
        positions(scratch.take<int>(kRoundTokens)),
        token_starts(scratch.take<int>(kRoundTokens + 1)),
        page_starts(scratch.take<int>(kRoundTokens)),
        pages(scratch.take<int>(size_t{kRoundTokens} * pages_each)),
        dense(op.attention) {
    const KvCache& cache = op.attention.cache;
    const int count = min(kRoundTokens, op.token_count()) * pages_each;
    dense.cache = {scratch.take<bf16>(size_t{kPageTokens} * count * cache.heads * cache.width), cache.heads,
                   cache.width, count};
    dense.batch = {.positions = positions,
                   .token_starts = token_starts,
                   .page_starts = page_starts,
                   .pages = pages,
                   .max_length = op.most_keys()};
    dense.window = 0;
  }

  void copy_page(const SparseAttentionOp& op, int token, int page) const {
    const KvCache& cache = op.attention.cache;
    const KeyList keys(op, token);
    const int first = page % pages_each * kPageTokens;
    EX_ASSERT(keys.size() <= dense.batch.max_length);
    if (first == 0) positions[page / pages_each] = keys.size() - 1;
    for (int i = 0; i < min(kPageTokens, keys.size() - first); ++i) {
      const int place = keys.place(first + i);
      for (int head = 0; head < cache.heads; ++head) {
        bf16* to = dense.cache.entry(page * kPageTokens + i, head);
        if (cache.is_fp8()) {
          const Fp8Entry entry = KeyList::fp8_entry(op, place, head);
          for (int col = 0; col < cache.width; ++col) to[col] = bf16(decode_element(entry, col));
        } else {
          std::copy_n(KeyList::entry(op, place, head), cache.width, to);
        }
      }
    }
  }
};

}  // namespace

void transform_heads(const HeadsOp& op) {
  parallel_for(op.tokens, [&](int64_t token) {
    vectorise([&] {
      for (int head = 0; head < op.heads; ++head) transform_head(SoloTeam{}, op, token * op.heads + head);
    });
  });
}

void pool(const PoolOp& op) {
  parallel_for(op.blocks.batch.tokens,
               [&](int64_t token) { pool_block(SoloTeam{}, op, static_cast<int>(token)); });
}

size_t selection_scratch_bytes(const SelectOp& op) {
  return sizeof(uint32_t) * 2 * min(kRoundTokens, op.keys.batch.tokens) * score_stride(op);
}

void select(const SelectOp& op, std::byte* scratch) {
  const Batch& batch = op.keys.batch;
  const int64_t stride = score_stride(op);
  const auto keys_of = [&](int64_t row) { return reinterpret_cast<uint32_t*>(scratch) + 2 * row * stride; };
  for (int first = 0; first < batch.tokens; first += kRoundTokens) {
    const int rows = min(kRoundTokens, batch.tokens - first);
    int most = 0;
    for (int row = 0; row < rows; ++row) most = max(most, op.keys.finished_blocks(first + row));
    EX_ASSERT(most <= stride);
    parallel_for(most > op.budget ? int64_t{rows} * ceil_div(most, kTaskKeys) : 0, [&](int64_t task) {
      const int token = first + static_cast<int>(task % rows),
                start = static_cast<int>(task / rows) * kTaskKeys;
      const int blocks = op.keys.finished_blocks(token);
      if (blocks <= op.budget) return;
      const int* table = block_table_of(batch, token);
      for (int key = start; key < min(start + kTaskKeys, blocks); key += kTileKeys)
        vectorise([&] { score_tile(op, token, table, key, blocks, keys_of(task % rows)); });
    });
    parallel_for(rows, [&](int64_t row) {
      const int blocks = op.keys.finished_blocks(first + static_cast<int>(row));
      int* chosen = op.chosen + (first + row) * op.budget;
      if (blocks <= op.budget) return std::iota(chosen, chosen + blocks, 0);
      choose(std::span(keys_of(row), blocks), keys_of(row) + stride, op.budget, chosen);
    });
  }
}

size_t attention_scratch_bytes(const SparseAttentionOp& op) {
  Carver scratch;
  const Gathered gathered(scratch, op);
  return scratch.used() + attention_scratch_bytes(gathered.dense);
}

void attend(const SparseAttentionOp& op, std::byte* scratch) {
  Carver memory(scratch);
  Gathered gathered(memory, op);
  AttentionOp& dense = gathered.dense;
  std::iota(gathered.token_starts, gathered.token_starts + kRoundTokens + 1, 0);
  std::iota(gathered.pages, gathered.pages + dense.cache.pages, 0);
  for (int i = 0; i < kRoundTokens; ++i) gathered.page_starts[i] = i * gathered.pages_each;

  for (int first = 0; first < op.token_count(); first += kRoundTokens) {
    const int tokens = min(kRoundTokens, op.token_count() - first);
    parallel_for(int64_t{tokens} * gathered.pages_each, [&](int64_t page) {
      gathered.copy_page(op, op.first_token + first + static_cast<int>(page / gathered.pages_each),
                         static_cast<int>(page));
    });
    dense.batch.tokens = dense.batch.sequences = dense.batch.decoding = tokens;
    attend(dense, memory.rest());
    dense.queries += int64_t{tokens} * dense.heads * dense.key_width;
    dense.y += int64_t{tokens} * dense.heads * dense.value_width;
  }
}

}  // namespace expertly::cpu
