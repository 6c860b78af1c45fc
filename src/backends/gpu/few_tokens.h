// Launches the operations of a few tokens, with their neighbours fused: by the dense kernel or the GEMV where
// they fit, and else by the skinny GEMM. A function named try_ launches nothing, and returns false or 0, if
// none suits.
#pragma once

#include "backends/gpu/backend.h"
#include "backends/gpu/launcher.h"
#include "backends/hopper/dense/params.h"

namespace expertly::gpu {

class FewTokens {
 public:
  FewTokens(const Kernels& kernels, Stream stream) : kernels_(kernels), stream_(stream) {}

  // Takes the first product, and perhaps the second, and returns how many. If given, `norm` must be fused in
  // front. `rounded`, if it has rows, is an FP8 copy of the first one's x.
  size_t try_products(const LinearOp& first, const LinearOp* second, const NormOp* norm = nullptr,
                      const QuantizeOp& rounded = {}) const;

  // A MoE block of one token. If given, `norm` must be fused in front.
  bool try_gemv(const MoeOp& op, std::byte* memory, const NormOp* norm) const;

  // The same for a few tokens. It ends with `finish`, to which it adds the sum.
  bool try_skinny(const MoeOp& op, std::byte* memory, const NormOp* norm, FinishOp finish) const;

  // A router's product, of any number of tokens. If given, `norm` must be fused in front.
  bool try_router(const std::optional<LinearOp>& router, const NormOp* norm, std::byte* memory) const;

 private:
  bool try_dense(const std::optional<hopper::dense::Params>& planned, const NormOp* norm) const;
  void run(const Op& op, std::byte* memory) const;

  const Kernels& kernels_;
  Stream stream_;
  mutable hopper::dense::LastVariant last_dense_;
};

}  // namespace expertly::gpu
