// From logits to tokens.
#pragma once

#include <cstdint>

namespace expertly {

// Temperature, then top-k, then top-p. Tokens that tie with the last one kept are kept too.
struct SampleRule {
  float temperature = 0;  // 0 takes the likeliest token
  float top_p = 1;
  int top_k = 0;
  int position = 0;
  uint64_t seed = 0;
};

struct Sample {
  int token;
  float logprob;  // under the unmodified logits; not finite if they were not
};

struct SampleOp {
  int rows = 0;
  int vocab = 0;
  const float* logits = nullptr;
  const SampleRule* rules = nullptr;
  Sample* samples = nullptr;
};

}  // namespace expertly
