// The sampler's memory: its scratch on the device, and its results in the host's pinned memory.
#pragma once

#include <span>

#include "core/carver.h"
#include "core/runtime.h"
#include "ops/sample_op.h"

namespace expertly {

struct SamplerScratch {
  float* logits;
  float* adjusted;
  Slice* slices;

  SamplerScratch(Carver& memory, size_t rows, int vocab)
      : logits(memory.take<float>(rows * vocab)),
        adjusted(memory.take<float>(rows * vocab)),
        slices(memory.take<Slice>(rows * 2 * slices_of(vocab))) {}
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
