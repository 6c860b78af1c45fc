// Attention over a paged cache.
#pragma once

#include "expertly/activation.h"
#include "formats/numbers.h"

namespace expertly {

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
