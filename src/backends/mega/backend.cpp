#include "backends/mega/backend.h"

#include <array>

#include "backends/hopper/gemm.h"
#include "backends/mega/plan.h"
#include "core/check.h"

namespace expertly {
namespace mega {
namespace {

using hopper::Form;

// Whether the kernel's ring, and its one quantised copy of the tokens, can serve the shared expert too.
bool fits_beside(const MlpOp& shared, const ExpertsOp& experts) {
  const Format format = shared.up.format;
  const bool same_tokens = shared.x == experts.x && !experts.weight_on_input;
  return shared.down.format == format &&
         (format == Format::bf16 ||
          (format == experts.up.format && (same_tokens || !takes_fp8_tokens(format))));
}

class FastestBackend final : public MegaBackend {
 public:
  using MegaBackend::run;
  using MegaBackend::scratch_bytes;
  using MegaBackend::why_not;

  std::string_view name() const override { return "hopper+mega"; }
  std::string why_not(const ExpertsOp& /*op*/) const override { return {}; }
  bool reaches_peers() const override { return false; }

  size_t scratch_bytes(const MoeOp& op) const override {
    return max(MegaBackend::scratch_bytes(op), hopper_backend().scratch_bytes(op));
  }

  // One kernel saves the time between kernels, which matters only while the products are short.
  void run(const MoeOp& op, Context context) const override {
    if (run_gemv(op, context)) return;
    if (MegaBackend::why_not(op.experts).empty() && form_for(op.experts) == Form::streaming)
      return MegaBackend::run(op, context);
    hopper_backend().run(op, context);
  }
};

}  // namespace

std::string MegaBackend::why_not(const ExpertsOp& op) const {
  if (op.up.format == op.down.format) return {};
  return fmt::format("the two products need one format, and are {} and {}", name_of(op.up.format),
                     name_of(op.down.format));
}

// Across ranks, it takes the others to have as many tokens as this one.
Form MegaBackend::form_for(const ExpertsOp& op) const {
  const gpu::Tiling tiling =
      choose_tiling(std::array{op.up, op.down}, max(static_cast<int>(op.pairs()), 1), true);
  return min(static_cast<Form>(tiling.id), Form::medium);  // larger tiles leave no registers to spare
}

size_t MegaBackend::scratch_bytes(const MoeOp& op) const { return carved_size<Plan>(op); }

void MegaBackend::run(const MoeOp& op, Context context) const {
  if (op.experts.tokens == 0 && !op.peers) return;
  const std::string reason = MegaBackend::why_not(op.experts);
  EX_CHECK(reason.empty(), "the mega backend cannot run these experts: {}", reason);
  if (op.norm) run(*op.norm, context);
  MoeOp fused = op;
  if (op.experts.tokens == 0) {
    fused = {.experts = op.experts, .peers = op.peers};  // the others' tokens still need its experts
  }
  if (fused.route && op.experts.weight_on_input) {
    run(*op.route, context);
    fused.route.reset();
  }
  if (fused.shared && !fits_beside(*op.shared, op.experts)) {
    run(*op.shared, context);
    fused.shared.reset();
  }
  Carver scratch(context.scratch);
  const Plan plan(scratch, fused, form_for(op.experts));
  run(plan.experts.weigh, context.stream);
  hopper::with_kernel_format(op.experts.up.format,
                             [&]<Format kFormat> { launch_layer<kFormat>(plan, blocks_, context.stream); });
}

}  // namespace mega

const Backend& mega_backend() {
  static const mega::MegaBackend backend;
  return backend;
}

const Backend& fastest_gpu_backend() {
  static const mega::FastestBackend backend;
  return backend;
}

}  // namespace expertly
