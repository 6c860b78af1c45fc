// The sampler's memory: its scratch on the device, and its results in the host's pinned memory.
#pragma once

#include <span>

#include "core/carver.h"
#include "core/runtime.h"
#include "ops/program.h"

namespace expertly {

struct SamplerScratch {
  float* logits;
  Slice* slices;

  SamplerScratch(Carver& memory, size_t rows, int vocab)
      : logits(memory.take<float>(rows * vocab)), slices(memory.take<Slice>(rows * 2 * slices_of(vocab))) {}
};

// The way from hidden states to tokens, within one step.
struct Sampling {
  SamplerScratch scratch;
  int vocab;
  int rows_at_once;  // for which the scratch has room
  bool adjusts;      // some row has a bias, a penalty or a mask
  const int* words;
  const int* history;

  // Lists the operations that make `count` rows of logits, from row `first` on.
  using Head = std::function<void(int first, int count, float* logits)>;

  // Lists the head and the sampler by turns. The last three arguments are a SampleOp's.
  void emit(Program& program, int rows, const Head& head, const SampleRule* rules, Sample* samples,
            int* tokens) const;
};

// Holds the results of one step's SampleReports. Few steps want many, so it grows when one does. The rules
// carry its address, which is therefore no part of a graph.
class ReportMemory {
 public:
  // It starts with room for this many rows under the default cap on top logprobs.
  ReportMemory(const Runtime& runtime, int rows, int vocab);

  // Points each rule's report at a part of its own. No step that used this memory may still be running.
  void assign(std::span<SampleRule> rules);

 private:
  const Runtime& runtime_;
  int vocab_;
  size_t capacity_;
  Handle memory_;
};

}  // namespace expertly
