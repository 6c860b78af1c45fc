#include "ops/sample.h"

#include <array>

#include "backends/cpu/kernels.h"
#include "core/parallel.h"
#include "core/team.h"
#include "ops/adjust.h"

namespace expertly::cpu {

void sample(const SampleOp& op) {
  const int parts = adjustment_parts(op);
  parallel_for(op.rows * parts, [&](int64_t task) {
    std::array<uint32_t, kAdjustmentTokens> counts;
    adjust_logits(SoloTeam{}, op, task / parts, task % parts, counts.data());
  });
  const int slices = slices_of(op.vocab);
  parallel_for(op.rows * slices,
               [&](int64_t task) { survey_slice<SoloTeam, 1>(op, task / slices, task % slices); });
  parallel_for(op.rows, [&](int64_t row) {
    std::array<uint32_t, kNucleusBins> bins;
    RowSampler<SoloTeam, SoloTeam, 1>(op, row, bins.data()).run();
  });
}

}  // namespace expertly::cpu
