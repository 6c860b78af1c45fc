#pragma once

#include "checkpoint/layout.h"
#include "checkpoint/model_spec.h"

namespace expertly {

// y = W x, for rows with no gaps.
inline LinearOp product(const Weights& weights, int tokens, const bf16* x, bf16* y,
                        const Activation& activation = {}) {
  return {weights, tokens, x, weights.cols, y, weights.rows, DType::bf16, activation};
}

// A dense layer's MLP, or a shared expert.
class Mlp {
 public:
  Mlp(Layout& layout, const std::string& prefix, int hidden, int inner, const Activation& activation,
      bool bias = false);

  size_t scratch_bytes(int tokens) const;
  void forward(int tokens, const bf16* x, bf16* y, Context context) const;

 private:
  const Backend* backend_;
  Activation activation_;
  Weights up_, down_;
};

}  // namespace expertly
