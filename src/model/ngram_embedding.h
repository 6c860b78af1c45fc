#pragma once

#include "model/residual.h"
#include "model/step.h"

namespace expertly {

// Qwen4's n-gram embedding, which adds to the streams of a gated residual before a layer. ops/ngram_op.h has
// the formulas. Its table is in the host's memory, and ranks divide the table's rows.
class NgramEmbedding {
 public:
  NgramEmbedding(Layout& layout, const std::string& layer, int hidden, const NgramSpec& spec);

  void emit(Program& program, const Step& step, ResidualStream& stream) const;

 private:
  int reach() const { return (spec_.taps - 1) * spec_.hash.order; }

  NgramSpec spec_;
  Ranks ranks_;
  HostTable table_;
  SideBySide projections_;  // of the keys, and of the value
  const float *key_gain_, *query_gain_, *convolution_gain_, *taps_;
  int cache_;
};

}  // namespace expertly
