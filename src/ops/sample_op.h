// From logits to tokens.
#pragma once

#include "core/common.h"

namespace expertly {

// What changes a row's logits before the draw. Lists are given by where they start in SampleOp::words.
struct Adjustment {
  float presence = 0;
  float frequency = 0;
  float repetition = 1;
  int prompt_tokens = 0;
  int pages = 0;   // those of SampleOp::history that hold the sequence
  int biases = 0;  // pairs of a token, each at most once, and the bits of a float
  int bias_count = 0;
  int mask = -1;  // a bit for each token, set if it is allowed

  EX_HD bool penalizes() const { return presence != 0 || frequency != 0 || repetition != 1; }
  EX_HD bool active() const { return penalizes() || bias_count > 0 || mask >= 0; }
};

// Temperature, then top-k, top-p and min-p. Tokens that tie with the last one kept are kept too.
struct SampleRule {
  float temperature = 0;  // 0 takes the likeliest token
  float top_p = 1;
  int top_k = 0;
  int position = 0;  // of the token to be drawn
  uint64_t seed = 0;
  float min_p = 0;
  int given = -1;     // if not negative, this token is scored and none is drawn
  int likeliest = 0;  // how many to list
  int place = 0;      // in SampleOp::samples and SampleOp::likeliest
  Adjustment adjustment{};
};

// The token is always in the vocabulary. Its log-probability is under the unmodified logits: NaN if they
// hold a NaN or +infinity, and -infinity if the adjustment left nothing to draw.
struct Sample {
  int token;
  float logprob;
};

// A row is cut into slices, so that many teams can read it at once.
struct Slice {
  static constexpr int kTokens = 1024;

  uint64_t best;  // see candidate()
  float top;      // the greatest logit
  float mass;     // in units of the likeliest token's
};

EX_HD int slices_of(int vocab) { return ceil_div(vocab, Slice::kTokens); }

struct SampleOp {
  static constexpr int kMaxLikeliest = 20;

  int rows = 0;
  int vocab = 0;
  const float* logits = nullptr;
  const SampleRule* rules = nullptr;
  Slice* slices = nullptr;  // scratch: [rows, 2, slices_of(vocab)]

  // The results. The first two may be in the host's pinned memory.
  Sample* samples = nullptr;
  Sample* likeliest = nullptr;  // [places, kMaxLikeliest]
  int* tokens = nullptr;        // [rows]

  // Only if some row has an active adjustment.
  float* adjusted = nullptr;  // scratch: [rows, vocab]
  const int* words = nullptr;
  const int* history = nullptr;  // the token in each slot of the cache
};

}  // namespace expertly
