// The sampler's memory: its scratch on the device, and its results in the host's pinned memory.
#pragma once

#include "core/carver.h"
#include "engine/sample_rules.h"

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

struct SamplerResults {
  Sample* samples;
  Sample* likeliest;

  SamplerResults(Carver& memory, size_t places)
      : samples(memory.take<Sample>(places)),
        likeliest(memory.take<Sample>(places * SampleOp::kMaxLikeliest)) {}

  SampledRows from(int place) const { return {samples + place, likeliest + place * SampleOp::kMaxLikeliest}; }
};

}  // namespace expertly
