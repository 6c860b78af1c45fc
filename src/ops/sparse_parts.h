// The logic of ops/sparse.h that all backends share.
#pragma once

#include "formats/job.h"
#include "ops/fp8_cache.h"
#include "ops/rope.h"
#include "ops/sparse.h"

namespace expertly {

// One head, for a team of any size. y may be x.
template <class Team>
EX_HD void apply_rule(Team team, const HeadRule& rule, int position, int width, const bf16* x, bf16* y) {
  const Source values{x};
  const auto mean_of = [&](const auto& term) {
    float sum = 0;
    for (int col = 8 * team.rank(); col < width; col += 8 * team.size()) {
      float run[8];
      values.load8(0, col, width, run);
      EX_UNROLL for (int i = 0; i < 8; ++i) sum += col + i < width ? term(run[i]) : 0;
    }
    return team.sum(sum) / static_cast<float>(width);
  };
  const float centre = rule.norm == HeadRule::Norm::layer ? mean_of([](float value) { return value; }) : 0;
  const auto square = [&](float value) { return (value - centre) * (value - centre); };
  const float scale = rule.norm == HeadRule::Norm::none ? 1 : 1 / sqrtf(mean_of(square) + rule.eps);
  const auto normalized = [&](float value, int col) {
    return (value - centre) * scale * (rule.weight ? rule.weight[col] : 1) + (rule.bias ? rule.bias[col] : 0);
  };

  const int pairs = rule.rope.width / 2;
  for (int pair = team.rank(); pair < pairs; pair += team.size()) {
    const int first = rule.rotary_column + (rule.rope.interleaved ? 2 * pair : pair);
    const int second = first + (rule.rope.interleaved ? 1 : pairs);
    const Rotation turn = rotation(rule.rope, rule.backwards ? -position : position, pair);
    const float a = normalized(static_cast<float>(x[first]), first);
    const float b = normalized(static_cast<float>(x[second]), second);
    y[first] = bf16(a * turn.cos - b * turn.sin);
    y[second] = bf16(b * turn.cos + a * turn.sin);
  }
  if (x == y && rule.norm == HeadRule::Norm::none) return;

  const auto take_unrotated = [&](int first, int end) {
    for (int col = first + 8 * team.rank(); col < end; col += 8 * team.size()) {
      float run[8];
      values.load8(0, col, end, run);
      bf16 rounded[8];
      EX_UNROLL for (int i = 0; i < 8; ++i) rounded[i] = bf16(normalized(run[i], min(col + i, end - 1)));
      store8(y + col, rounded, end - col);
    }
  };
  take_unrotated(0, rule.rotary_column);
  take_unrotated(rule.rotary_column + rule.rope.width, width);
}

// `index` counts tokens times heads.
template <class Team>
EX_HD void transform_head(Team team, const HeadsOp& op, int64_t index) {
  const int64_t token = index / op.heads, head = index % op.heads, column = head * op.width;
  bf16* y = op.y + (op.y_rows ? op.y_rows[token] : token) * op.y_stride + column;
  apply_rule(team, op.rule, op.positions[token], op.width, op.x + token * op.x_stride + column, y);
  if (!op.cache.is_fp8()) return;
  team.sync();
  encode_entry(team, y, op.cache.fp8_entry(op.cache_slots[token], static_cast<int>(head)));
}

// One channel of the block that starts at this position, by an online softmax. A batch's loads overlap.
EX_HD float pool_channel(const PoolOp& op, const int* table, int start, int channel) {
  constexpr int kBatch = 8;
  const int block = op.blocks.block(), end = start + block;
  float top = -1e30F, total = 0, sum = 0;
  for (int first = op.overlaps ? max(start - block, 0) : start; first < end; first += kBatch) {
    float values[kBatch], gates[kBatch];
    EX_UNROLL for (int i = 0; i < kBatch; ++i) {
      const int position = min(first + i, end - 1);
      const int col = channel + (op.overlaps && position >= start ? op.blocks.width : 0);
      const bf16* entry = op.tokens.entry(op.tokens.row(table, position));
      values[i] = static_cast<float>(entry[col]);
      gates[i] = op.bias ? static_cast<float>(entry[op.values() + col]) +
                               op.bias[(position & (block - 1)) * op.values() + col]
                         : 0;
    }
    EX_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i >= end) break;
      const float raised = max(top, gates[i]);
      const float decay = expf(top - raised), weight = expf(gates[i] - raised);
      sum = sum * decay + weight * values[i];
      total = total * decay + weight;
      top = raised;
    }
  }
  return sum / total;
}

// Does nothing unless the token finishes a block.
template <class Team>
EX_HD void pool_block(Team team, const PoolOp& op, int token) {
  const BlockCache& blocks = op.blocks;
  const int position = blocks.batch.positions[token];
  const int start = position + 1 - blocks.block();
  if ((start & (blocks.block() - 1)) != 0) return;
  const int* table = block_table_of(op.tokens.batch, token);
  const int row = blocks.row_in(blocks.batch.cache_slots[token] / kPageTokens, position);
  bf16* entry = blocks.is_fp8() ? op.staged + int64_t{token} * blocks.width : blocks.entry(row);
  for (int channel = team.rank(); channel < blocks.width; channel += team.size())
    entry[channel] = bf16(pool_channel(op, table, start, channel));
  team.sync();
  apply_rule(team, op.rule, start, blocks.width, entry, entry);
  if (!blocks.is_fp8()) return;
  team.sync();
  encode_entry(team, entry, blocks.fp8_entry(row));
}

// Orders as the scores do. Any NaN has a place too, so that a selection is always valid.
EX_HD uint32_t score_key(float score) {
  const auto bits = bits_as<uint32_t>(score + 0.0F);  // -0 becomes +0
  return bits ^ (bits >> 31 ? ~0U : 1U << 31);
}

// The keys of one token of a SparseAttentionOp.
class KeyList {
 public:
  EX_HD KeyList(const SparseAttentionOp& op, int token) : op_(op) {
    const AttentionOp& attention = op.attention;
    const Selection& selection = op.selection;
    const int end = attention.batch.positions[token] + 1;
    const int finished = end >> selection.block_bits;
    const int blocks = selection.chosen ? min(finished, selection.budget) : finished;
    const int sequence = sequence_of(attention.batch, token);
    table_ = attention.batch.pages + attention.batch.page_starts[sequence];
    if (is_pooled()) pooled_table_ = op.pooled.batch.pages + op.pooled.batch.page_starts[sequence];
    if (selection.chosen) chosen_ = selection.chosen + int64_t{token} * selection.budget;
    selected_ = attention.window == 0 ? blocks << selection.block_bits : is_pooled() ? blocks : 0;
    first_recent_ = attention.window == 0 ? finished << selection.block_bits : max(end - attention.window, 0);
    size_ = selected_ + end - first_recent_;
  }

  EX_HD int size() const { return size_; }
  EX_HD int selected() const { return selected_; }  // the first keys, which depend on the choice

  // A slot of the attention's cache or, if negative, the complement of a row of `pooled`.
  EX_HD int place(int index) const {
    int position = first_recent_ + index - selected_;
    if (index < selected_) {
      const int bits = is_pooled() ? 0 : op_.selection.block_bits;
      const int block = chosen_ ? chosen_[index >> bits] : index >> bits;
      if (is_pooled()) return ~op_.pooled.row(pooled_table_, block);
      position = (block << bits) + (index & ((1 << bits) - 1));
    }
    return table_[position / kPageTokens] * kPageTokens + position % kPageTokens;
  }

  EX_HD static const bf16* entry(const SparseAttentionOp& op, int place, int head) {
    return place < 0 ? op.pooled.entry(~place) : op.attention.cache.entry(place, head);
  }
  EX_HD static Fp8Entry fp8_entry(const SparseAttentionOp& op, int place, int head) {
    return place < 0 ? op.pooled.fp8_entry(~place) : op.attention.cache.fp8_entry(place, head);
  }

 private:
  EX_HD bool is_pooled() const { return op_.pooled.width > 0; }

  const SparseAttentionOp& op_;
  const int *table_, *pooled_table_ = nullptr, *chosen_ = nullptr;
  int selected_, first_recent_, size_;
};

}  // namespace expertly
