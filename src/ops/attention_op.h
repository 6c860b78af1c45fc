// Attention over a paged cache.
#pragma once

#include "ops/cache.h"
#include "ops/gate.h"
#include "ops/ops.h"

namespace expertly {

// The tokens of one step, as attention sees them: a run of consecutive positions from each of several
// sequences, and their block tables. A sequence that verifies drafts counts once for each of its tokens.
struct Batch {
  int tokens = 0;
  int sequences = 0;
  const int* positions = nullptr;     // [tokens]
  const int* cache_slots = nullptr;   // [tokens]: page * kPageTokens + the place in the page
  const int* token_starts = nullptr;  // [sequences + 1]
  const int* page_starts = nullptr;   // [sequences]: where each one's block table begins in `pages`
  const int* pages = nullptr;

  int decoding = 0;               // the leading sequences that have one token each; the others prefill
  bool has_long_context = false;  // a decoding sequence is long enough to be split over the whole GPU
  bool skewed = false;            // a decoding sequence is far longer than most
  bool verifies = false;          // some decoding tokens see each other's entries
  int prompt_pages = 0;           // in the prefills' block tables, which follow each other with no gaps
  int max_length = 0;             // no sequence is longer; it sizes the CPU's scratch
  int64_t prompt_pairs = 0;       // of a prefill's token and a key that is not after it

  // Kernels choose their split of the keys by these two flags and not by the lengths, so that a few graphs
  // serve all lengths.
  void note_decoding_lengths(int longest, int64_t total) {
    constexpr int kLongContext = 6144;
    constexpr int kWorthSplitting = 3072;
    has_long_context = longest > kLongContext;
    skewed = longest > kWorthSplitting && int64_t{longest} * decoding > 3 * total;
  }

  bool decodes() const { return decoding == sequences; }

  Batch without_prompts() const {
    Batch part = *this;
    part.tokens = part.sequences = decoding;
    return part;
  }
};

// An entry of an FP8 cache (fp8_cache.h). The columns before `split` have one scale, and the rest another.
struct Fp8Entry {
  uint8_t* codes;
  bf16* scales;
  int width, split;
};

// One layer's cache: [pages, heads, kPageTokens, width]. An entry is a key and then a value, or for MLA
// the latent and then the rotary key.
// In FP8, a head's page is its entries' codes, [kPageTokens, width], and then their scales, [kPageTokens, 2].
struct KvCache {
  void* data = nullptr;
  int heads = 0;
  int width = 0;
  int pages = 0;
  DType dtype = DType::bf16;  // or u8, for FP8 codes
  int split = 0;              // the column at which an entry's second part starts; in FP8 each has a scale

  EX_HD bool is_fp8() const { return size_of(dtype) == 1; }
  EX_HD int entry_bytes() const { return expertly::entry_bytes(dtype, width); }
  EX_HD int row_bytes() const { return width * size_of(dtype); }  // without the scales

  EX_HD bf16* entry(int slot, int head) const {
    return static_cast<bf16*>(data) + (first_row(slot, head) + slot % kPageTokens) * width;
  }
  EX_HD uint8_t* bytes(int slot, int head) const {
    return page(slot, head) + slot % kPageTokens * row_bytes();
  }
  EX_HD bf16* scales(int slot, int head) const {
    return reinterpret_cast<bf16*>(page(slot, head) + kPageTokens * width) + slot % kPageTokens * 2;
  }
  EX_HD Fp8Entry fp8_entry(int slot, int head) const {
    return {bytes(slot, head), scales(slot, head), width, split};
  }

 private:
  EX_HD int64_t first_row(int slot, int head) const {
    return (int64_t{slot / kPageTokens} * heads + head) * kPageTokens;
  }
  EX_HD uint8_t* page(int slot, int head) const {
    return static_cast<uint8_t*>(data) + first_row(slot, head) * entry_bytes();
  }
};

struct Rope {
  const float* frequencies = nullptr;  // [width / 2]
  int width = 0;                       // the leading elements of a head that rotate
  bool interleaved = false;            // pairs are (2i, 2i + 1) rather than (i, i + width / 2)
  float amplitude = 1;
};

// Takes heads out of a projection's output, and normalises, clips, rotates and stores them in the cache.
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
  bf16* queries = nullptr;  // [tokens, query.heads, query_width], for attention alone to read
  int query_width = 0;
  KvCache cache;
  bf16* staged = nullptr;  // [tokens, heads, width]: a backend's scratch, where entries wait to become FP8

  size_t staged_bytes() const {
    return cache.is_fp8() ? sizeof(bf16) * batch.tokens * cache.heads * cache.width : 0;
  }

  EX_HD bf16* entry(int64_t token, int slot, int head) const {
    return cache.is_fp8() ? staged + (token * cache.heads + head) * cache.width : cache.entry(slot, head);
  }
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

  EX_HD int group() const { return heads / cache.heads; }
};

// Neighbours in a Program that a backend may fuse. The fused kernel leaves unwritten what they pass to each
// other, so a product that follows attention, or its gate, must be the only reader of its y.
struct RopeAttentionOp {
  RopeOp rope;
  AttentionOp attention;
  std::optional<LinearOp> projection;  // MLA's: by heads, from attention.y into rows with no gaps
  std::optional<GateOp> gate;          // of attention.y, with no norm
};

// MLA for a batch's prompts and some of the heads, with each head's own keys and values. Queries and keys end
// in the same rotary part as in the absorbed form.
struct ExpandedAttentionOp {
  AttentionOp absorbed;  // its y is not used
  int first_head = 0;
  int heads = 0;
  int key_width = 0;  // without the rotary part
  int value_width = 0;
  const bf16* queries = nullptr;  // [tokens, absorbed.heads, key_width + rotary_width()]
  int64_t query_stride = 0;       // between tokens
  const bf16* entries = nullptr;  // [prompt_pages * kPageTokens, heads, key_width + value_width]
  bf16* y = nullptr;              // [tokens, absorbed.heads, value_width]

  int rotary_width() const { return absorbed.key_width - absorbed.value_width; }
};

// A job that lists the cache slots of the prompts' pages.
struct ListPromptSlots {
  Batch batch;
  int* slots;

  int64_t tasks() const { return batch.prompt_pages; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int page = batch.pages[batch.page_starts[batch.decoding] + task];
    for (int i = team.rank(); i < kPageTokens; i += team.size())
      slots[task * kPageTokens + i] = page * kPageTokens + i;
  }
};

}  // namespace expertly
