#pragma once

#include "config/model_spec.h"
#include "weights/layout.h"

namespace expertly {

// A dense layer's MLP, or a shared expert.
class Mlp {
 public:
  struct Options {
    bool bias = false;
    bool whole = false;  // every rank holds all of it, rather than some of its inner features
    bool fused = false;  // its gate and up may come as one tensor
  };

  Mlp(Layout& layout, const std::string& prefix, int hidden, int inner, const Activation& activation,
      const Options& options);

  // False for a copy of another rank's part, which a sum must leave out.
  bool contributes() const { return whole_ || ranks_.rank() < share_.parts; }

  // This rank's part alone.
  MlpOp op(int tokens, const bf16* x = nullptr, bf16* y = nullptr) const {
    return {up_, down_, activation_, tokens, x, y};
  }

  void emit(Program& program, int tokens, const bf16* x, bf16* y) const;

 private:
  Ranks ranks_;
  bool whole_;
  Share share_;
  Activation activation_;
  Weights up_, down_;
};

}  // namespace expertly
