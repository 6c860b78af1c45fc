#include "ops/backend.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backends/cpu/jobs.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/products.h"
#include "backends/cpu/sparse.h"
#include "backends/cpu/vectorise.h"
#include "core/overloaded.h"
#include "core/parallel.h"
#include "core/team.h"
#include "ops/rope.h"
#include "ops/route.h"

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

void route(const RouteOp& op, std::byte* memory) {
  Carver scratch(memory);
  const LinearOp product = router_product(op, scratch);
  cpu::linear(product, scratch.rest());
  parallel_for(op.tokens, [&](int64_t token) {
    std::array<uint32_t, size_t{3} * Routing::kMaxExperts> words;
    route_token(SoloTeam{}, op, static_cast<const float*>(product.y), token, words.data());
  });
}

void normalize(const NormOp& op) {
  parallel_for(op.tokens, [&](int64_t token) { cpu::vectorise([&] { normalize_token(op, token); }); });
}

void rotate(RopeOp op, std::byte* scratch) {
  op.staged = reinterpret_cast<bf16*>(scratch);
  const int heads = rope_heads(op);
  parallel_for(int64_t{op.batch.tokens} * heads, [&](int64_t task) {
    cpu::vectorise([&] { rope_head(SoloTeam{}, op, task / heads, static_cast<int>(task % heads)); });
  });
  if (!op.cache.is_fp8()) return;
  parallel_for(int64_t{op.batch.tokens} * op.cache.heads,
               [&](int64_t index) { cpu::vectorise([&] { encode_staged(SoloTeam{}, op, index); }); });
}

void gate(const GateOp& op) {
  parallel_for(int64_t{op.tokens} * op.heads, [&](int64_t task) {
    cpu::vectorise([&] { gate_head(SoloTeam{}, op, task / op.heads, static_cast<int>(task % op.heads)); });
  });
}

class CpuBackend final : public Backend {
 public:
  using Backend::scratch_bytes;

  std::string_view name() const override { return "cpu"; }

  std::string why_not(const Op& op) const override {
    const auto* linear = std::get_if<LinearOp>(&op);
    return linear && linear->weights.format == Format::mxfp4_fp8 ? "it does not round activations to FP8"
                                                                 : "";
  }

  size_t scratch_bytes(const Op& any) const override {
    return std::visit(Overloaded{
                          [](const LinearOp& op) { return cpu::linear_scratch_bytes(op); },
                          [](const ExpertsOp& op) { return cpu::experts_scratch_bytes(op); },
                          [](const RopeOp& op) { return op.staged_bytes(); },
                          [](const AttentionOp& op) { return cpu::attention_scratch_bytes(op); },
                          [](const ExpandedAttentionOp& op) { return cpu::attention_scratch_bytes(op); },
                          [](const SelectOp& op) { return cpu::selection_scratch_bytes(op); },
                          [](const SparseAttentionOp& op) { return cpu::attention_scratch_bytes(op); },
                          [](const RouteOp& op) {
                            Carver scratch;
                            const LinearOp product = router_product(op, scratch);
                            return scratch.used() + cpu::linear_scratch_bytes(product);
                          },
                          [&](const MlpOp& op) { return scratch_bytes(parts_of(op)); },
                          [&](const MoeOp& op) { return scratch_bytes(parts_of(op)); },
                          [](const auto& /*op*/) { return size_t{0}; },
                      },
                      any);
  }

  void launch(std::span<const Instruction> instructions, Stream stream) const override {
    for (const Instruction& next : instructions) {
      std::visit(Overloaded{
                     [&](const LinearOp& op) { cpu::linear(op, next.scratch); },
                     [&](const NormOp& op) { normalize(op); },
                     [&](const MlpOp& op) { run(parts_of(op, next.scratch), stream); },
                     [&](const RouteOp& op) { route(op, next.scratch); },
                     [&](const ExpertsOp& op) { cpu::experts(op, next.scratch); },
                     [&](const MoeOp& op) { run(parts_of(op, next.scratch), stream); },
                     [&](const RopeOp& op) { rotate(op, next.scratch); },
                     [&](const AttentionOp& op) { cpu::attend(op, next.scratch); },
                     [&](const ExpandedAttentionOp& op) { cpu::attend(op, next.scratch); },
                     [&](const HeadsOp& op) { cpu::transform_heads(op); },
                     [&](const PoolOp& op) { cpu::pool(op); },
                     [&](const SelectOp& op) { cpu::select(op, next.scratch); },
                     [&](const SparseAttentionOp& op) { cpu::attend(op, next.scratch); },
                     [&](const RecurrentOp& op) { cpu::recur(op); },
                     [&](const GateOp& op) { gate(op); },
                     [&](const SampleOp& op) { cpu::sample(op); },
                     [&](const RowOp& op) { cpu::run_rows(op); },
                     [&](const Job& job) { cpu::run_job(job); },
                     [&](const HostOp& op) { op.enqueue(stream); },
                 },
                 next.op);
    }
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace expertly
