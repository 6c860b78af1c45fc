#pragma once

#include "model/residual.h"
#include "model/step.h"
#include "moe/block.h"

namespace expertly {

// Gemma 4's feed-forward block: an MLP beside the experts. The MLP, the router and the experts each have
// their own norm of the stream, and the two outputs are normalised before they are added.
class ParallelFfn {
 public:
  struct Inputs {
    bf16 *router, *experts;
  };

  ParallelFfn(Layout& layout, const std::string& layer, const ModelSpec& model, const LayerSpec& spec);

  // Has the stream's next read, which makes the MLP's input, make the other two as well.
  Inputs request_inputs(Program& program, ResidualStream& stream) const;

  void emit(Program& program, const Step& step, const bf16* x, Inputs inputs, bf16* y, int* ids) const;

  const MoeBlock& moe() const { return moe_; }

 private:
  Mlp mlp_;
  MoeBlock moe_;
  int width_;
  float eps_;
  const float *router_gain_, *expert_scales_, *experts_gain_, *after_mlp_, *after_experts_;
};

}  // namespace expertly
