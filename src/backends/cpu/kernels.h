// The vectorised inner loops. Highway compiles them for several instruction sets and picks one at run time.
#pragma once

#include "core/carver.h"
#include "ops/attention_op.h"
#include "ops/recurrent.h"
#include "ops/sample_op.h"

namespace expertly::cpu {

constexpr int kMaxLanes = 16;
constexpr int kPanelRows = 48;
constexpr int kPanelTokens = 64;

// Some rows of one matrix times some tokens. Each token is float32 or, if takes_pairs() says so, BF16
// two to a word; zeros pad it to kMaxLanes words.
struct Panel {
  Weights matrix;
  int first_row, rows;
  const float* const* x;
  int tokens;
};
using PanelSums = float[kPanelTokens][kPanelRows];

// Whether this CPU multiplies pairs of BF16 values, and these weights suit that.
bool takes_pairs(const Weights& weights);

// Every sum takes the same order, however many rows and tokens the panel has.
void multiply_panel(const Panel& panel, PanelSums& sums);
void multiply_four_bit(const Panel& panel, PanelSums& sums);  // its part for those formats

size_t attention_scratch_bytes(const AttentionOp& op);
size_t attention_scratch_bytes(const ExpandedAttentionOp& op);
void attend(const AttentionOp& op, std::byte* scratch);
void attend(const ExpandedAttentionOp& op, std::byte* scratch);

// One thread's part of that scratch.
struct AttentionBuffers {
  static constexpr int kMaxHeads = 4;  // that a thread takes at once

  const void** entries;  // [2, keys]
  float* rows;           // [kMaxHeads, keys + width]

  AttentionBuffers(Carver& scratch, const AttentionOp& op, const ExpandedAttentionOp* expanded) {
    const size_t keys = op.window > 0 ? min(op.window, op.batch.max_length) : op.batch.max_length;
    const int width = max(max(op.key_width, op.value_width),
                          expanded ? max(expanded->key_width, expanded->value_width) : 0);
    entries = scratch.take<const void*>(2 * keys);
    rows = scratch.take<float>(kMaxHeads * (round_up(keys, kMaxLanes) + round_up(width, kMaxLanes)));
  }
};

void recur(const RecurrentOp& op);
void sample(const SampleOp& op);

}  // namespace expertly::cpu
