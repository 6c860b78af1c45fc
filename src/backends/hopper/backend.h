#pragma once

#include "backends/cuda/gpu_backend.h"
#include "backends/hopper/tiles.h"

namespace expertly::hopper {

gpu::Tiling tiling_of(std::span<const Weights> products, Form form);

class HopperBackend : public gpu::GpuBackend {
 public:
  using GpuBackend::run;
  using GpuBackend::scratch_bytes;
  using GpuBackend::why_not;

  // Tests and benchmarks may fix the form, which a single token then takes too.
  explicit HopperBackend(std::optional<Form> form = {}) : form_(form) {}

  std::string_view name() const override { return "hopper"; }
  std::string why_not(const ExpandedAttentionOp& op) const override;

  size_t scratch_bytes(const ExpertsOp& op) const override;
  size_t scratch_bytes(const MoeOp& op) const override;

  void run(const LinearOp& op, Context context) const override;
  void run(const NormedLinearOp& op, Context context) const override;
  void run(const MlpOp& op, Context context) const override;
  void run(const ExpertsOp& op, Context context) const override;
  void run(const MoeOp& op, Context context) const override;
  void run(const AttentionOp& op, Context context) const override;
  void run(const ExpandedAttentionOp& op, Context context) const override;

 protected:
  // Runs the layer with the single token's kernel, or else does nothing and returns false.
  bool run_gemv(const MoeOp& op, Context context) const;

  gpu::Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed) const override;
  void multiply(const gpu::Gemm& gemm, const gpu::Tiling& tiling, Stream stream) const override;

 private:
  std::optional<Form> form_;
};

}  // namespace expertly::hopper
