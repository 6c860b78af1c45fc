// What a mixer keeps between steps. It declares that, and the engine finds the memory.
#pragma once

#include <vector>

#include "core/common.h"
#include "expertly/tensor.h"

namespace expertly {

constexpr int kPageTokens = 64;

// An entry of one-byte codes also has two BF16 scales (fp8_cache.h).
EX_HD int entry_bytes(DType dtype, int width) {
  return width * size_of(dtype) + (size_of(dtype) == 1 ? 4 : 0);
}

// Where an entry stands for several tokens, it lies in the page of the last.
EX_HD int entries_in_page(int tokens_per_entry) { return ceil_div(kPageTokens, tokens_per_entry); }

// Pages of FP8 entries are padded, so that the next one's codes can be loaded 16 at a time.
EX_HD int64_t bytes_of_page(DType dtype, int width, int entries) {
  return round_up(int64_t{entries} * entry_bytes(dtype, width), size_of(dtype) == 1 ? 16 : 1);
}

// One array of a mixer. Its pages are [heads, kPageTokens, width], or for a state [heads, width].
struct CacheSpec {
  enum class Keep : uint8_t {
    history,  // an entry for every token
    window,   // an entry for each of the last `window` tokens
    state,    // one entry for the whole sequence, which every token rewrites
  };

  Keep keep = Keep::history;
  int window = 0;
  int heads = 0;
  int width = 0;
  DType dtype = DType::bf16;

  // Every rank must group the caches alike, so they are compared by this and not by the rank's own `heads`.
  std::vector<int> heads_by_rank{};

  // A state cannot be cut back, so it waits until drafts have been judged. For each of their tokens, the step
  // meanwhile keeps a record of this many BF16s.
  int record_width = 0;

  int tokens_per_entry = 1;  // more makes a history's pages shorter

  size_t page_bytes() const {
    return heads * bytes_of_page(dtype, width, keep == Keep::state ? 1 : entries_in_page(tokens_per_entry));
  }
};

// Where a sequence's recurrent state lies during one step, as pages of the state arrays. Padding has page 0.
struct StateSlots {
  static constexpr int kZero = -1;

  int from = kZero;  // the state before the step: `to`, a snapshot in the prefix cache, or zeros
  int to = 0;        // gets the state after the tokens that the step keeps
  int snapshot = 0;  // gets the state of the first `snapshot_at` tokens, if the step keeps the last of those
  int snapshot_at = 0;  // 0 for no snapshot
};

}  // namespace expertly
