// The vectorised inner loops. Highway compiles them for several instruction sets and picks one at run time.
#pragma once

#include "ops/attention_op.h"
#include "ops/ops.h"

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

void attend(const AttentionOp& op);
void attend(const ExpandedAttentionOp& op);

}  // namespace expertly::cpu
