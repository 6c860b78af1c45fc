#include "ops/backend.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backends/cpu/jobs.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/products.h"
#include "backends/cpu/vectorise.h"
#include "core/parallel.h"
#include "core/team.h"
#include "ops/adjust.h"
#include "ops/rope.h"
#include "ops/route.h"
#include "ops/sample.h"

namespace expertly {
namespace {

template <class Value>
void normalize(const NormOp& op, const Value* values, bf16* y) {
  constexpr int kChains = 16;  // one sum would wait for each of its additions
  const int width = op.width;
  const auto square = [&](int i) {
    const double value = static_cast<float>(values[i]);
    return value * value;
  };
  std::array<double, kChains> squares{};
  int first = 0;
  for (; first + kChains <= width; first += kChains) {
    for (int i = 0; i < kChains; ++i) squares[i] += square(first + i);
  }
  for (int i = first; i < width; ++i) squares[0] += square(i);
  const double mean = std::accumulate(squares.begin(), squares.end(), 0.0) / width;
  const auto inverse_rms = static_cast<float>(1 / std::sqrt(mean + op.eps));
  for (int i = 0; i < width; ++i) y[i] = bf16(static_cast<float>(values[i]) * inverse_rms * op.weight[i]);
}

void normalize_token(const NormOp& op, int64_t token) {
  const bf16* x = op.x + (op.token_ids ? op.token_ids[token] : token) * op.x_stride;
  bf16* y = op.y + token * op.y_stride;
  if (!op.residual) return normalize(op, x, y);
  float* stream = op.residual + token * op.width;
  if (op.earlier_residual) std::copy_n(op.earlier_residual + token * op.width, op.width, stream);
  if (op.token_ids) std::fill_n(stream, op.width, 0.0F);
  for (int i = 0; i < op.width; ++i) stream[i] += static_cast<float>(x[i]) * op.x_scale;
  normalize(op, stream, y);
}

class CpuBackend final : public Backend {
 public:
  std::string_view name() const override { return "cpu"; }

  std::string why_not(const Weights& weights) const override {
    return weights.format == Format::mxfp4_fp8 ? "it does not round activations to FP8" : "";
  }
  std::string why_not(const AttentionOp& /*op*/) const override { return {}; }
  std::string why_not(const ExpandedAttentionOp& /*op*/) const override { return {}; }

  size_t scratch_bytes(const LinearOp& op) const override { return cpu::linear_scratch_bytes(op); }
  size_t scratch_bytes(const ExpertsOp& op) const override { return cpu::experts_scratch_bytes(op); }
  size_t scratch_bytes(const AttentionOp& /*op*/) const override { return 0; }

  size_t scratch_bytes(const RouteOp& op) const override {
    Carver scratch;
    const LinearOp product = router_product(op, scratch);
    return scratch.used() + scratch_bytes(product);
  }

  void run(const LinearOp& op, Context context) const override { cpu::linear(op, context.scratch); }
  void run(const ExpertsOp& op, Context context) const override { cpu::experts(op, context.scratch); }

  void run(const RouteOp& op, Context context) const override {
    Carver scratch(context.scratch);
    const LinearOp product = router_product(op, scratch);
    cpu::linear(product, scratch.rest());
    parallel_for(op.tokens, [&](int64_t token) {
      std::array<uint32_t, size_t{3} * Routing::kMaxExperts> words;
      route_token(SoloTeam{}, op, static_cast<const float*>(product.y), token, words.data());
    });
  }

  void run(const NormOp& op, Context /*context*/) const override {
    parallel_for(op.tokens, [&](int64_t token) { cpu::vectorise([&] { normalize_token(op, token); }); });
  }

  void run(const RopeOp& op, Context /*context*/) const override {
    const int heads = rope_heads(op);
    parallel_for(int64_t{op.batch.tokens} * heads, [&](int64_t task) {
      cpu::vectorise([&] { rope_head(SoloTeam{}, op, task / heads, static_cast<int>(task % heads)); });
    });
  }

  void run(const AttentionOp& op, Context /*context*/) const override { cpu::attend(op); }
  void run(const ExpandedAttentionOp& op, Context /*context*/) const override { cpu::attend(op); }

  void run(const SampleOp& op, Context /*context*/) const override {
    const int parts = adjustment_parts(op);
    parallel_for(op.rows * parts, [&](int64_t task) {
      std::array<uint32_t, kAdjustmentTokens> counts;
      adjust_logits(SoloTeam{}, op, task / parts, task % parts, counts.data());
    });
    const int slices = slices_of(op.vocab);
    parallel_for(op.rows * slices,
                 [&](int64_t task) { survey_slice<SoloTeam, 1>(op, task / slices, task % slices); });
    parallel_for(op.rows, [&](int64_t row) { RowSampler<SoloTeam, SoloTeam, 1>(op, row).run(); });
  }

  void run(const Job& job, Stream /*stream*/) const override { cpu::run_job(job); }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace expertly
