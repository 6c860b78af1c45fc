#include "backends/cpu/jobs.h"

#include "backends/cpu/vectorise.h"
#include "core/parallel.h"
#include "core/team.h"

namespace expertly::cpu {
namespace {

template <class Work>
void run_task(const Work& work, int64_t task) {
  work(SoloTeam{}, task);
}

// Most of loading is BF16 that stays as it is.
void run_task(const Convert& work, int64_t task) {
  if (work.from.dtype != DType::bf16 || work.dtype != DType::bf16 || work.from.col_stride != 1)
    return work(SoloTeam{}, task);
  constexpr int16_t kInfinity = 0x7F80;
  const Patch patch = Strips::patch(work.rows, work.cols, task);
  int16_t largest = 0;
  for (int row = patch.row; row < patch.row + patch.rows; ++row) {
    auto* to = static_cast<int16_t*>(work.to) + int64_t{row} * work.cols + patch.col;
    std::memcpy(to, work.from.bytes(row, patch.col), patch.cols * sizeof(bf16));
    for (int i = 0; i < patch.cols; ++i) largest = max(largest, static_cast<int16_t>(to[i] & 0x7FFF));
  }
  work.alarm.require(largest < kInfinity);
}

}  // namespace

void run_job(const Job& job) {
  std::visit(
      [](const auto& work) {
        parallel_for(work.tasks(), [&](int64_t task) { vectorise([&] { run_task(work, task); }); });
      },
      job);
}

}  // namespace expertly::cpu
