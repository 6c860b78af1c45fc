#include "ops/rows.h"

#include "backends/cpu/jobs.h"
#include "backends/cpu/vectorise.h"
#include "core/parallel.h"
#include "core/team.h"

namespace expertly::cpu {

void run_rows(const RowOp& op) {
  std::visit(
      [](const auto& work) {
        parallel_for(work.tasks(),
                     [&](int64_t task) { vectorise([&] { run_task(SoloTeam{}, work, task); }); });
      },
      op);
}

}  // namespace expertly::cpu
