// The n-gram embedding. Hashes of a token's last few ids choose rows of a very large table. Those make a
// value that each residual stream gates, and that joins it both directly and through a dilated convolution.
#pragma once

#include "formats/weights.h"
#include "ops/step_jobs.h"
#include "ops/streams_op.h"

namespace expertly {

// The n-gram of length n has the hash xor of (id at t - i) * multipliers[i], over i < n. Each n from 2 has
// `heads_each` heads, and a head's row is the hash modulo its size, after the rows of the heads before it.
struct NgramHash {
  static constexpr int kMaxOrder = 4;
  static constexpr int kMaxHeads = 32;

  int order = 0, heads_each = 0;
  int end_token = 0;  // stands for the ids before the text, and before its own last appearance
  int64_t multipliers[kMaxOrder] = {};
  int starts[kMaxHeads + 1] = {};  // of each head's rows

  EX_HD int heads() const { return (order - 1) * heads_each; }
  bool operator==(const NgramHash&) const = default;
};

struct StepSequences {
  int count = 0;
  const StepSequence* data = nullptr;

  EX_HD const StepSequence& of_token(int64_t token) const {
    int first = 0;
    for (int end = count; end - first > 1;) {
      const int middle = (first + end) / 2;
      (data[middle].first_token <= token ? first : end) = middle;
    }
    return data[first];
  }
};

// Joins each head's row. A row that another rank holds is zeros.
struct LookUpNgramsOp {
  NgramHash hash;
  Weights table;  // BF16, or FP8 with a scale for each row
  int first_row = 0;
  int tokens = 0;
  StepSequences sequences{};
  const int* positions = nullptr;
  const int* page_starts = nullptr;  // of group 0
  const int* pages = nullptr;
  const int* history = nullptr;  // the id in each of its slots
  bf16* y = nullptr;             // [tokens, heads, table.cols]

  int64_t tasks() const { return tokens; }
};

// With s = rms_norm(key_i) * key_gain_i . query_i / sqrt(width): U_i = sigmoid(sign(s) sqrt(|s|)) value.
// X_i += U_i, and the convolution's input is rms_norm(U_i) * gain_i.
struct GateNgramsOp {
  Streams streams;
  const bf16* queries;  // the normalised streams
  const bf16* keys;     // [tokens, kCount, width], in rows of `stride`
  const bf16* values;   // [tokens, width], likewise
  int stride;
  const float* key_gain;
  const float* gain;
  float eps;
  bf16* inputs;
  bf16* record;  // gets a copy of the first `recorded` tokens' inputs
  int recorded;

  int64_t tasks() const { return int64_t{streams.tokens} * Streams::kCount; }
};

// A depthwise convolution's inputs: the step's, and the last `reach` before those in each sequence's state.
struct PastInputs {
  StepSequences sequences;
  int channels, reach;
  const bf16* inputs;  // [tokens, channels]
  bf16* states;        // [pages, reach, channels], the oldest first

  // `index` counts from the sequence's first token in the step. Null stands for zeros.
  EX_HD const bf16* at(const StepSequence& sequence, int index) const {
    if (index >= 0) return inputs + int64_t{sequence.first_token + index} * channels;
    return sequence.state.from == StateSlots::kZero ? nullptr : state(sequence.state.from, reach + index);
  }
  EX_HD bf16* state(int page, int row) const { return states + (int64_t{page} * reach + row) * channels; }
};

// X += silu(convolution of the inputs).
struct ConvolveStreamsOp {
  Streams streams;
  PastInputs past;
  const float* taps;  // [channels, tap_count], the oldest first
  int tap_count, dilation;

  int64_t tasks() const { return int64_t{streams.tokens} * Streams::kCount; }
};

// Moves the states on, and takes their snapshots. As in a RecurrentOp, the sequences that verify drafts wait
// for the replay(), which follows AcceptTokens and takes the tokens that were kept from the record.
struct KeepInputsOp {
  PastInputs past;
  int verifying;
  const bf16* record;
  bool replays = false;

  KeepInputsOp replay() const {
    KeepInputsOp op = *this;
    op.past.sequences.count = verifying;
    op.past.inputs = record;
    op.replays = true;
    return op;
  }

  int64_t tasks() const { return int64_t{past.sequences.count} * Streams::kCount; }
};

}  // namespace expertly
