// From logits to tokens.
#pragma once

#include <atomic>
#include <cfloat>

#include "core/common.h"

namespace expertly {

// What changes a row's logits before the draw. Lists are given by where they start in SampleOp::words.
struct Adjustment {
  // The logit of a token that the mask allows and a bias or a bad word bars. Such a token is drawn only if
  // the mask leaves no other.
  static constexpr float kLastResort = -FLT_MAX;

  float presence = 0;
  float frequency = 0;
  float repetition = 1;
  int prompt_tokens = 0;
  int pages = 0;   // those of SampleOp::history that hold the sequence
  int biases = 0;  // pairs of a token, each at most once, and the bits of a float
  int bias_count = 0;
  int mask = -1;      // a bit for each token, set if it is allowed
  int bad_words = 0;  // their tokens end to end, with the last of each word stored as ~token
  int bad_word_tokens = 0;

  EX_HD bool penalizes() const { return presence != 0 || frequency != 0 || repetition != 1; }
  EX_HD bool active() const { return penalizes() || bias_count > 0 || mask >= 0 || bad_word_tokens > 0; }
};

// The token is always in the vocabulary. Its log-probability is NaN if the model's logits hold a NaN or
// +infinity, and -infinity if the adjustment left nothing to draw.
struct Sample {
  int token;
  float logprob;
};

// How a row's tokens are scored, and what is written besides its Sample.
struct SampleReport {
  bool tempered = false;   // scores come from the adjusted logits at the temperature, not from the model's
  bool truncated = false;  // and they are normalised over what top-k, top-p and min-p keep
  bool with_rank = false;
  bool with_candidates = false;
  int top_count = 0;
  std::byte* results = nullptr;  // has room for bytes(), and may be in the host's pinned memory

  EX_HD size_t bytes(int vocab) const {
    return sizeof(Sample) * top_count + sizeof(int) * (with_rank + with_candidates * ceil_div(vocab, 32));
  }

  // By logit, and then by id. An entry whose logprob is -infinity ends the list early.
  EX_HD Sample* top_logprobs() const { return reinterpret_cast<Sample*>(results); }
  // The token's place in that order, from 1.
  EX_HD int* rank() const { return reinterpret_cast<int*>(top_logprobs() + top_count); }
  // A bit for each token, set if the draw could have given it.
  EX_HD uint32_t* candidates() const { return reinterpret_cast<uint32_t*>(rank() + with_rank); }
};

// Temperature, then top-k, top-p and min-p. Tokens that tie with the last one kept are kept too.
struct SampleRule {
  float temperature = 0;  // 0 is greedy
  float top_p = 1;
  int top_k = 0;
  int position = 0;  // of the token to be drawn
  uint64_t seed = 0;
  float min_p = 0;
  int given = -1;  // if not negative, this token is scored and none is drawn
  int place = 0;   // in SampleOp::samples
  Adjustment adjustment{};
  SampleReport report{};
};

// A row is cut into slices, so that many teams can read it at once. This is one slice's softmax state.
struct Slice {
  static constexpr int kTokens = 1024;

  uint64_t best;  // the greatest logit and its token, packed by candidate()
  float top;      // the greatest logit
  float sum_exp;  // of (logit - top) / temperature
};

EX_HD int slices_of(int vocab) { return ceil_div(vocab, Slice::kTokens); }

struct SampleOp {
  int rows = 0;
  int vocab = 0;
  const float* logits = nullptr;
  const SampleRule* rules = nullptr;
  Slice* slices = nullptr;  // scratch: [rows, 2, slices_of(vocab)]

  Sample* samples = nullptr;  // may be in the host's pinned memory
  int* tokens = nullptr;      // [rows]

  // Only if some row has an active adjustment.
  float* adjusted = nullptr;  // scratch: [rows, vocab]
  const int* words = nullptr;
  const int* history = nullptr;  // the token in each slot of the cache
};

// Integer atomics on a team's own memory, whose results do not depend on the order of the threads.
EX_HD void atomic_add(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicAdd(&word, value);
#else
  std::atomic_ref(word).fetch_add(value, std::memory_order_relaxed);
#endif
}

EX_HD void atomic_or(uint32_t& word, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicOr(&word, value);
#else
  std::atomic_ref(word).fetch_or(value, std::memory_order_relaxed);
#endif
}

}  // namespace expertly
