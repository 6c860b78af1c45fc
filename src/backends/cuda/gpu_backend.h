#pragma once

#include <span>

#include "backends/cuda/kernels.h"

namespace expertly::gpu {

// One launch of a backend's matrix kernel. FP8 weights take FP8 tokens, and the others BF16 tokens.
struct Gemm {
  struct Input {
    const void* data;
    int64_t stride;         // between tokens, in elements
    const float* scales;    // FP8 only: [tokens, ceil(cols / 128)]
    const int* rows;        // if given, token t is row rows[t]
    int step;               // columns from one expert's input to the next one's
    bool repeated = false;  // every token is row 0
  };
  struct Output {
    void* data;
    DType dtype;  // bf16, f32, or e4m3 if the tiling requantises
    int64_t stride;
    float* scales;
    int step;
  };

  Weights weights;
  Activation activation;
  float scale;
  int tokens;  // at most this many, when they are sorted
  Input x;
  Output y;
  RoutedRows routed{};
  bool routed_earlier = false;  // an earlier product has waited for the routing, so this one need not
};

struct Tiling {
  static constexpr int kFewestTokens = 16;

  int id;  // the backend's own
  int tile_tokens;
  bool requantizes;  // the first product can write FP8 for the second
};

// Everything that GPU backends share. They differ only in the matrix kernel.
class GpuBackend : public Backend {
 public:
  std::string why_not(const Weights& weights) const override;
  std::string why_not(const AttentionOp& op) const override;

  size_t scratch_bytes(const LinearOp& op) const override;
  size_t scratch_bytes(const RouteOp& op) const override;
  size_t scratch_bytes(const ExpertsOp& op) const override;
  size_t scratch_bytes(const AttentionOp& op) const override { return attention_scratch_bytes(op); }

  void run(const LinearOp& op, Context context) const override;
  void run(const RouteOp& op, Context context) const override;
  void run(const ExpertsOp& op, Context context) const override;
  void run(const NormOp& op, Context context) const override;
  void run(const RopeOp& op, Context context) const override { rotate(op, context.stream); }
  void run(const AttentionOp& op, Context context) const override { attend(op, context); }
  void run(const SampleOp& op, Context context) const override { sample(op, context.stream); }
  void run(const Job& job, Stream stream) const override { run_job(job, stream); }

 protected:
  // One tiling for a chain of products. `tokens` are spread over the experts if `routed`, and else all
  // of them go to each expert.
  virtual Tiling choose_tiling(std::span<const Weights> products, int tokens, bool routed) const = 0;
  virtual void multiply(const Gemm& gemm, const Tiling& tiling, Stream stream) const = 0;
};

}  // namespace expertly::gpu
