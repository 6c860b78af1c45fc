// What the engine gives a model for one forward pass. All pointers are the device's.
#pragma once

#include <functional>
#include <vector>

#include "ops/attention_op.h"
#include "ops/step_jobs.h"

namespace expertly {

// One of the caches that the model declared, as a step sees it.
struct CacheView {
  std::byte* data = nullptr;
  int pages = 0;
  Batch batch{};           // with the block tables of the cache's group; a state has Step::sequences instead
  bf16* record = nullptr;  // a state's, for the tokens of the sequences that verify drafts
};

struct Step {
  int tokens = 0;
  const int* token_ids = nullptr;
  const int* history = nullptr;  // the id in each slot of cache group 0
  int sequence_count = 0;
  const StepSequence* sequences = nullptr;
  int verifying = 0, drafts = 0;    // the leading sequences that have drafts, and how many each has
  std::vector<CacheView> caches{};  // in the order of Layout::caches()
  bool batch_invariant = false;
  bool only_caches = false;  // no output is wanted, so attention may stop once it has written its entries
  const int* horizons = nullptr;  // [tokens]: if given, the last position that each token sees
  bf16* taps = nullptr;           // [tokens, a draft's taps or streams, hidden_size]
  bf16* hidden = nullptr;  // [tokens, hidden_size]: each block's input, and at last the final norm's output
  int* experts = nullptr;  // [MoE layers, tokens, top_k]
  int* chosen = nullptr;   // [tokens, shared_budget]: if given, the indexers leave their choices here

  std::vector<int> group_tokens{};  // of each attention group, unless all have as many as this one

  // If set, it is called after each block's operations have been listed, with the block's input and output.
  // They are null for a block that the layer lacks.
  std::function<void(const bf16* x, const bf16* y)> observer{};

  // A mixer's attention, completed with this step's view of its cache.
  AttentionOp attention(AttentionOp op, int cache, const bf16* queries, bf16* y) const {
    op.batch = caches[cache].batch;
    if (horizons) op.batch.positions = horizons;
    op.cache.data = caches[cache].data;
    op.cache.pages = caches[cache].pages;
    op.batch_invariant = batch_invariant;
    op.queries = queries;
    op.y = y;
    return op;
  }
};

}  // namespace expertly
