#pragma once

#include "checkpoint/layout.h"
#include "checkpoint/model_spec.h"

namespace expertly {

// A dense layer's MLP, or a shared expert.
class Mlp {
 public:
  Mlp(Layout& layout, const std::string& prefix, int hidden, int inner, const Activation& activation,
      bool bias = false);

  MlpOp op(int tokens, const bf16* x = nullptr, bf16* y = nullptr) const {
    return {up_, down_, activation_, tokens, x, y};
  }

  size_t scratch_bytes(int tokens) const { return backend_->scratch_bytes(op(tokens)); }
  void forward(int tokens, const bf16* x, bf16* y, Context context) const {
    backend_->run(op(tokens, x, y), context);
  }

 private:
  const Backend* backend_;
  Activation activation_;
  Weights up_, down_;
};

}  // namespace expertly
