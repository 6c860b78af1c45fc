// What the recurrent mixers share: their caches, and the path from their projections to their output.
#pragma once

#include "model/step.h"
#include "ops/recurrent.h"
#include "weights/layout.h"

namespace expertly {

class Recurrence {
 public:
  Recurrence() = default;

  // The two operations come with their sizes and weights. `output` is this rank's part of the last
  // projection, which is one of `parts`.
  Recurrence(Layout& layout, const RecurrentOp& op, const GateOp& gate, const Weights& output, int parts);

  // Copies of those operations, for the mixer to point at its projections.
  RecurrentOp op() const { return op_; }
  GateOp gate() const { return gate_; }

  void emit(Program& program, const Step& step, RecurrentOp op, GateOp gate, bf16* y) const;

 private:
  Ranks ranks_;
  RecurrentOp op_;
  GateOp gate_;
  Weights output_;
  int parts_ = 1;
  int states_ = 0, past_inputs_ = 0;  // caches
};

// Points the three convolutions at their rows of one matrix of taps, which holds them in this order.
void share_taps(const Weights& taps, std::initializer_list<std::pair<RecurrentOp::Convolved*, int>> parts);

}  // namespace expertly
