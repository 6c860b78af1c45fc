#pragma once

#include <span>

#include "backends/cuda/kernels.h"
#include "backends/cuda/plans.h"

namespace expertly::gpu {

// Everything that GPU backends share. They differ only in the kernels that tensor cores bound.
class GpuBackend : public Backend {
 public:
  using Backend::run;
  using Backend::scratch_bytes;
  using Backend::why_not;

  std::string why_not(const Weights& weights) const override;
  std::string why_not(const AttentionOp& op) const override;
  std::string why_not(const NormOp& op) const override;

  bool scatters(Format format) const override { return format == Format::nvfp4 || format == Format::mxfp4; }

  size_t scratch_bytes(const LinearOp& op) const override;
  size_t scratch_bytes(const MlpOp& op) const override;
  size_t scratch_bytes(const RouteOp& op) const override;
  size_t scratch_bytes(const ExpertsOp& op) const override;
  size_t scratch_bytes(const AttentionOp& op) const override { return attention_scratch_bytes(op); }

  void run(const LinearOp& op, Context context) const override;
  void run(const MlpOp& op, Context context) const override;
  void run(const RouteOp& op, Context context) const override;
  void run(const ExpertsOp& op, Context context) const override;
  void run(const NormOp& op, Context context) const override;
  void run(const RopeOp& op, Context context) const override { rotate(op, context.stream); }
  void run(const AttentionOp& op, Context context) const override;
  void run(const RopeAttentionOp& op, Context context) const override;
  void run(const SampleOp& op, Context context) const override { sample(op, context.stream); }
  void run(const Job& job, Stream stream) const override { run_job(job, stream); }

 protected:
  // One tiling for a chain of products. `tokens` are spread over the experts if `routed`, and else all
  // of them go to each expert.
  virtual Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed) const = 0;
  virtual void multiply(const Gemm& gemm, const Tiling& tiling, Stream stream) const = 0;

 private:
  void quantize_and_multiply(const QuantizeOp& quantize, Gemm gemm, const Tiling& tiling,
                             Stream stream) const;
  void multiply(const MlpPlan& plan, Stream stream) const;
};

}  // namespace expertly::gpu
