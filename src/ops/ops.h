// The operations of a decoder, each described by one value. Activations are BF16, a row for each token;
// strides are in elements; sums are in float32.
#pragma once

#include "expertly/activation.h"
#include "expertly/routing.h"
#include "formats/weights.h"
#include "ops/sample_op.h"

namespace expertly {

// y = activation(W x * scale + bias). With several matrices in the stack (one for each attention head),
// matrix e reads x from column e * x_step, and writes y from column e * y_step.
struct LinearOp {
  Weights weights;
  int tokens = 0;
  const bf16* x = nullptr;
  int64_t x_stride = 0;
  void* y = nullptr;
  int64_t y_stride = 0;
  DType y_dtype = DType::bf16;  // or f32
  Activation activation{};
  float scale = 1;
  const int* x_rows = nullptr;  // if given, token t is row x_rows[t] of x
  int x_step = 0;
  int y_step = 0;
};

// Chooses each token's experts, best first.
struct RouteOp {
  Routing rule;
  int experts = 0;
  Weights router;  // bf16_pair; one more row, if there is one, is the shared expert's gate
  const float* logit_bias = nullptr;
  const float* correction_bias = nullptr;  // changes the choice, never the weights
  int tokens = 0;
  const bf16* x = nullptr;
  int* ids = nullptr;            // [tokens, top_k]
  float* weights = nullptr;      // [tokens, top_k]
  float* shared_gate = nullptr;  // [tokens], written if the router has that row
  bool ids_given = false;        // they are read, not written; one out of range weighs nothing
};

// y = the sum over slots, in order, of weight * down(activation(up(x))), plus shared * shared_gate.
// An id outside [0, experts) contributes nothing.
struct ExpertsOp {
  Weights up, down;
  Activation activation;
  int top_k = 0;
  bool weight_on_input = false;
  int tokens = 0;
  const bf16* x = nullptr;
  const int* ids = nullptr;
  const float* weights = nullptr;
  bf16* y = nullptr;
  const bf16* shared = nullptr;
  const float* shared_gate = nullptr;

  int64_t pairs() const { return int64_t{tokens} * top_k; }
};

// y = rms_norm(x) * weight. With a residual stream, x * x_scale is first added to it, and the sum is
// what is normalised. y may be x.
struct NormOp {
  const float* weight = nullptr;
  float eps = 0;
  int tokens = 0;
  int width = 0;
  const bf16* x = nullptr;
  int64_t x_stride = 0;
  bf16* y = nullptr;
  int64_t y_stride = 0;
  float* residual = nullptr;
  float x_scale = 1;
  const int* token_ids = nullptr;  // if given, x is the embedding table and the stream starts here
};

constexpr int kPageTokens = 64;

// The tokens of one step: a run of consecutive positions from each of several sequences.
struct Batch {
  int tokens = 0;
  int sequences = 0;
  const int* positions = nullptr;     // [tokens]
  const int* cache_slots = nullptr;   // [tokens]: page * kPageTokens + the place in the page
  const int* token_starts = nullptr;  // [sequences + 1]
  const int* page_starts = nullptr;   // [sequences]: where each one's list begins in `pages`
  const int* pages = nullptr;
};

// One layer's cache: [pages, heads, kPageTokens, width]. An entry is a key and then a value, or for MLA
// the latent and then the rotary key.
struct KvCache {
  bf16* data = nullptr;
  int heads = 0;
  int width = 0;

  EX_HD bf16* entry(int slot, int head) const {
    return data + ((int64_t{slot / kPageTokens} * heads + head) * kPageTokens + slot % kPageTokens) * width;
  }
};

struct Rope {
  const float* frequencies = nullptr;  // [width / 2]
  int width = 0;                       // the leading elements of a head that rotate
  bool interleaved = false;            // pairs are (2i, 2i + 1) rather than (i, i + width / 2)
  float amplitude = 1;
};

// Takes heads out of a projection's output, and normalises, clips, rotates and stores them.
struct RopeOp {
  struct Part {
    const bf16* x = nullptr;
    int64_t x_stride = 0;
    int head_step = 0;
    int heads = 0;
    int width = 0;
    const float* norm = nullptr;
    bool rotate = false;
    int column = 0;  // in the query head or the cache entry
  };

  Batch batch;
  Rope rope;
  Part query, key, value;
  float eps = 0;
  float clip = Activation::kUnbounded;
  bf16* queries = nullptr;  // [tokens, query.heads, query_width]
  int query_width = 0;
  KvCache cache;
};

// Causal attention over the cache, which already holds this step's tokens.
struct AttentionOp {
  Batch batch;
  KvCache cache;
  int heads = 0;
  int key_width = 0;  // a key is the start of a cache entry
  int value_column = 0;
  int value_width = 0;
  float scale = 0;
  int window = 0;                // if positive, a token sees this many positions, its own included
  const float* sinks = nullptr;  // [heads]: one more logit in the softmax, with no value
  bool batch_invariant = false;
  const bf16* queries = nullptr;  // [tokens, heads, key_width]
  bf16* y = nullptr;              // [tokens, heads, value_width]
};

}  // namespace expertly
