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
  Batch batch{};  // with the block tables of the cache's group; a state has Step::sequences instead
};

struct Step {
  int tokens = 0;
  const int* token_ids = nullptr;
  int sequence_count = 0;
  const StepSequence* sequences = nullptr;
  std::vector<CacheView> caches{};  // in the order of Layout::caches()
  bool batch_invariant = false;
  bf16* hidden =
      nullptr;  // [tokens, hidden_size]: each block's input, and at the end the final norm's output
  int* experts = nullptr;  // [MoE layers, tokens, top_k]

  // If set, it is called after each block's operations have been listed, with the block's input and output.
  // They are null for a block that the layer lacks.
  std::function<void(const bf16* x, const bf16* y)> observer{};

  // A mixer's attention, completed with this step's view of its cache.
  AttentionOp attention(AttentionOp op, int cache, const bf16* queries, bf16* y) const {
    op.batch = caches[cache].batch;
    op.cache.data = reinterpret_cast<bf16*>(caches[cache].data);
    op.cache.pages = caches[cache].pages;
    op.batch_invariant = batch_invariant;
    op.queries = queries;
    op.y = y;
    return op;
  }
};

}  // namespace expertly
