#pragma once

#include "core/carver.h"
#include "engine/sequence.h"
#include "ops/attention_op.h"
#include "ops/sample_op.h"

namespace expertly {

// All that a step's launches depend on, and so what a graph is kept by.
struct StepShape {
  int tokens = 0, sequences = 0, rows = 0;  // with padding
  bool adjusts = false;                     // some row has a bias, a penalty or a mask
  int decoding = 0;                         // this and the rest as in Batch
  bool has_long_context = false, skewed = false;
  int prompt_pages = 0;
  int64_t prompt_pairs = 0;

  // A step of one token for each sequence is padded to one of a few sizes, so that a few graphs serve all.
  static StepShape of(std::span<const Chunk> chunks, const Limits& limits);

  bool decodes() const { return tokens == sequences; }
  auto operator<=>(const StepShape&) const = default;
};

// What the host sends for a step, in one block. The layout depends only on the shape.
struct StepInputs {
  int* first_place;  // of the results
  int *token_ids, *positions, *cache_slots, *token_starts, *page_starts;
  int* row_tokens;
  SampleRule* rules;
  int* words;  // lists of any length: pages, biases and masks

  StepInputs(Carver& memory, const StepShape& shape);

  static size_t most_bytes(const Limits& limits, int vocab);

  Batch batch(const StepShape& shape) const;

  // Returns the end of what it wrote.
  const void* write(std::span<const Chunk> chunks, const StepShape& shape, int place) const;
};

}  // namespace expertly
