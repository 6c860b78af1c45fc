// What Gemma's layers need: a norm on both sides of each block, and a few small steps of their own.
#pragma once

#include "ops/streams_op.h"

namespace expertly {

// stream = (stream + rms_norm(y) * y_gain) * scalar. Each output is then rms_norm(stream) * gain * factor.
struct SandwichOp {
  static constexpr int kMaxOutputs = 3;

  struct Output {
    bf16* x = nullptr;  // null for none
    const float* gain = nullptr;
    float factor = 1;
  };

  int tokens = 0, width = 0;
  float eps = 0;
  Addend y{};
  const float* y_gain = nullptr;  // without one, y is added as it is
  const float* scalar = nullptr;  // if given
  float* stream = nullptr;
  Output outputs[kMaxOutputs] = {};

  int64_t tasks() const { return tokens; }
};

// y = rms_norm(y) * y_gain + rms_norm(other) * other_gain.
struct JoinBranchesOp {
  int tokens, width;
  float eps;
  bf16* y;
  const float* y_gain;
  const bf16* other;
  const float* other_gain;

  int64_t tasks() const { return tokens; }
};

// weights[pair] *= scales[ids[pair]].
struct ScaleChoicesOp {
  static constexpr int kPairsEach = 256;

  int pairs;
  const int* ids;
  const float* scales;
  float* weights;

  int64_t tasks() const { return ceil_div(pairs, kPairsEach); }
};

// logits = cap * tanh(logits / cap).
struct CapLogitsOp {
  static constexpr int kEach = 2048;

  int64_t count;
  float cap;
  float* logits;

  int64_t tasks() const { return ceil_div(count, kEach); }
};

// For attention whose value is v = rms_norm(k), and whose key is v * key_gain with some of its pairs rotated.
// Where nothing rotates, query . key = (query * key_gain) . v, so the cache needs only v and the rotated
// pairs, and is read as MLA's is. This makes that part of each query, and takes the pairs out for a RopeOp.
struct AbsorbKeysOp {
  int tokens, heads, kv_heads, width;
  int pairs;           // the first so many of each half of a head rotate
  const bf16* inputs;  // [tokens, heads + kv_heads, width], in rows of `stride`
  int stride;
  int key_column;
  const float* query_gain;
  const float* key_gain;
  float eps;
  bf16* queries;  // [tokens, heads, width + 2 * pairs], of which this fills the first `width`
  bf16* rotary;   // [tokens, heads + kv_heads, 2 * pairs]

  int64_t tasks() const { return int64_t{tokens} * (heads + kv_heads); }
};

}  // namespace expertly
