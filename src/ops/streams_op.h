// Wide residuals, which keep several streams for each token. A block's input is a mix of them, and its output
// is added to each with a weight of its own. All those weights are functions of the streams.
#pragma once

#include "formats/numbers.h"

namespace expertly {

struct Streams {
  static constexpr int kCount = 4;

  // The products that make the weights have few rows and very many columns. They are cut into this many runs
  // of columns, so that several SMs share them, and the operation that reads them adds the runs in order.
  static constexpr int kParts = 8;

  int tokens = 0, width = 0;
  float* data = nullptr;  // [tokens, kCount, width]

  EX_HD int64_t start(int64_t token, int stream) const { return (token * kCount + stream) * width; }
};

// What a residual stream has yet to take in.
struct Addend {
  const bf16* rows = nullptr;      // null for nothing
  const int* token_ids = nullptr;  // if given, the rows are the embedding table and the stream starts here
  float scale = 1;

  EX_HD const bf16* row(int64_t token, int width) const {
    return rows + (token_ids ? token_ids[token] : token) * width;
  }
};

// What a token keeps while a block runs.
struct StreamWeights {
  float output[Streams::kCount];                   // of the block's output, in each stream
  float mixing[Streams::kCount][Streams::kCount];  // mHC's: of stream i, in the next stream j
  float squares;                                   // mHC's: the sum over all the streams
};

// ---- Manifold-constrained hyper-connections (mHC)

// X_j = output_j y + the sum of mixing_ij X_i.
struct MixStreamsOp {
  Streams streams;
  Addend y;
  StreamWeights* weights;
  bf16* rounded;  // a copy of the new streams

  int64_t tasks() const { return streams.tokens; }
};

// m = fn rms_norm(all the streams) * scale + base has kCount values for the input, as many for the output,
// and then the mixing's, by rows. x = rms_norm(the sum of (sigmoid(m_i) + floor) X_i) * gain.
struct CollapseStreamsOp {
  static constexpr int kTokensEach = 32;

  int tokens, width;
  const bf16* rounded;
  StreamWeights* weights;
  const float* products;  // [tokens, kParts, 2 * rows] of fn as bf16_pair; null takes the streams' mean
  int rows;               // kCount at the model's end, where no block follows
  const float* scale;     // one for each of m's sections
  const float* base;
  float floor;
  int sinkhorn_rounds;
  const float* gain;
  float eps;
  bf16* x;

  // The first tasks make the weights for the next MixStreamsOp, a token for each member.
  EX_HD int weighing_tasks() const { return rows > Streams::kCount ? ceil_div(tokens, kTokensEach) : 0; }
  int64_t tasks() const { return weighing_tasks() + tokens; }
};

// ---- The gated residual

// X_i += output_i y, and N_i = rms_norm(X_i) * gain_i.
struct InjectStreamsOp {
  Streams streams;
  Addend y;
  const StreamWeights* weights;
  const float* gain;  // [kCount, width]
  float eps;
  bf16* normed;

  int64_t tasks() const { return int64_t{streams.tokens} * Streams::kCount; }
};

// With p = W N / kCount: y = silu(the first `rank` of p), and output = 2 sigmoid(the next kCount).
struct ActivateLowRankOp {
  int tokens, rank;
  const float* products;  // [tokens, kParts, stride]
  int stride;
  bf16* y;
  StreamWeights* weights;  // null at the model's end

  int64_t tasks() const { return tokens; }
};

// x = the mean of sigmoid(gates_i) * N_i.
struct GateStreamsOp {
  int tokens, width;
  const bf16* gates;
  const bf16* normed;
  bf16* x;

  int64_t tasks() const { return tokens; }
};

}  // namespace expertly
