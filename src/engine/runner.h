#pragma once

#include <map>

#include "core/memory.h"
#include "engine/pipeline.h"
#include "engine/sampler.h"
#include "engine/step_inputs.h"
#include "model/decoder.h"

namespace expertly {

// Runs steps on the device. It owns the cache, the scratch and the graphs. A decode step is one kernel and a
// graph, which writes its results straight into pinned memory. Steps use the two halves of that in turn.
class Runner final : public Executor {
 public:
  // The device memory beyond the weights and the cache.
  static size_t work_bytes(const Decoder& decoder, const Limits& limits);

  Runner(Device device, const Decoder& decoder, const Limits& limits, bool batch_invariant);

  std::function<StepResults()> launch(std::span<const Chunk> chunks,
                                      std::span<const StepShape> shapes) override;

  // The output head takes this many rows at a time, which bounds the logits' memory.
  static int head_rows(const Limits& limits) { return min(limits.step_tokens, 256); }

  // Copies the logits of the last step, which must have had at most head_rows() rows.
  void copy_logits(int rows, float* to) const;

  // While `blocks` is set, a step leaves there each block's input and output, [2 * layers, 2, tokens,
  // hidden], and launches its kernels without a graph.
  void record_blocks(std::vector<bf16>* blocks) { blocks_ = blocks; }

  // Likewise, while `logits` is set, a step adds there the logits of each draft that a DraftModel makes.
  void record_drafts(std::deque<std::vector<float>>* logits) { draft_logits_ = logits; }

  // See DraftProbe. No step may be under way.
  void simulate_acceptance(float chance);
  void bypass_drafter(bool bypass);

  void sleep();
  void wake();
  bool awake() const { return cache_.resident() && work_.resident(); }

  size_t cache_bytes() const { return cache_.size(); }
  size_t scratch_bytes() const { return work_.size(); }

 private:
  struct Pinned;
  struct Work;

  int groups() const { return static_cast<int>(layout_.groups().size()); }
  Pinned pinned() const;
  Work work() const;
  void record(Program& program, Step& step) const;
  void record_logits(Program& program, const float* logits, int rows) const;
  Program program_of(const StepShape& shape, std::span<const StepShape> shapes) const;
  Program serving(std::span<const StepShape> shapes) const;

  const Runtime& runtime_;
  const Decoder& decoder_;
  CacheLayout layout_;
  Limits limits_;
  bool batch_invariant_;
  Handle stream_, pinned_;
  ReportMemory reports_[2];
  std::map<StepShape, std::function<void()>> graphs_;
  Memory cache_, work_;  // after the rest, because giving them back waits for the device
  std::vector<std::vector<std::byte*>> arrays_;  // of each pool, in cache_
  int half_ = 0;
  std::vector<bf16>* blocks_ = nullptr;
  std::deque<std::vector<float>>* draft_logits_ = nullptr;
  float simulated_acceptance_ = -1;
  bool bypasses_drafter_ = false;
};

}  // namespace expertly
