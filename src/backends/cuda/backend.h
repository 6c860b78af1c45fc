#pragma once

#include "backends/cuda/gpu_backend.h"
#include "backends/cuda/tiles.h"

namespace expertly::portable {

// For every GPU from sm_80 on.
class CudaBackend : public gpu::GpuBackend {
 public:
  using GpuBackend::run;
  using GpuBackend::why_not;

  // Tests and benchmarks may fix the form.
  explicit CudaBackend(std::optional<Form> form = {}) : form_(form) {}

  std::string_view name() const override { return "cuda"; }
  std::string why_not(const Weights& weights) const override;
  std::string why_not(const ExpandedAttentionOp& op) const override;

  void run(const ExpandedAttentionOp& op, Context context) const override;

 protected:
  gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed) const override;
  void multiply(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) const override;

 private:
  std::optional<Form> form_;
};

}  // namespace expertly::portable
