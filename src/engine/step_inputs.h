// From a step's chunks to the one block of memory that the device gets.
#pragma once

#include "core/carver.h"
#include "engine/cache_layout.h"
#include "engine/sequence.h"
#include "ops/attention_op.h"
#include "ops/step_jobs.h"

namespace expertly {

// All that a step's list of operations depends on. Steps of equal shape can share a CUDA graph.
struct StepShape {
  int tokens = 0, sequences = 0, rows = 0;  // with padding
  int verifying = 0;                        // the leading sequences that have drafts
  int drafts = 0;                           // of each of those
  bool adjusts = false;                     // some row has a bias, a penalty or a mask

  // As in Batch.
  int decoding = 0;
  bool has_long_context = false, skewed = false;
  int prompt_pages = 0;
  int64_t prompt_pairs = 0;

  // A uniform step is padded to one of a few sizes, so that a few graphs serve all.
  static StepShape of(std::span<const Chunk> chunks, const Limits& limits);

  // The attention groups' shapes. If every step is uniform, with as many drafts, they are padded to one size,
  // an idle group's too. Then no group's operations depend on the others' shapes, and graphs can hold them.
  static void align(std::span<StepShape> groups);
  void pad(int sequence_count);

  // Every sequence has one token, or every sequence verifies drafts.
  bool is_uniform() const { return tokens == sequences || verifying == sequences; }

  // Batch::sequences, in which each draft counts as one more.
  int tables() const { return sequences + verifying * drafts; }

  auto operator<=>(const StepShape&) const = default;
};

// A step's arrays. Their layout depends only on the shape, so the host's copy and the device's agree.
struct StepInputs {
  int groups;
  int* first_place;  // of the results
  StepSequence* sequences;
  int* token_ids;  // BeginStep fills in those that the host does not know
  int* token_starts;
  int* page_starts;  // [groups, tables]
  int* row_tokens;
  SampleRule* rules;
  int* words;  // lists of any length: block tables, biases, masks and hints

  StepInputs(Carver& memory, const StepShape& shape, int group_count);
  static size_t max_bytes(const Limits& limits, int groups, int vocab);

  // Returns the end of what it wrote.
  const void* write(std::span<const Chunk> chunks, const StepShape& shape, int place) const;
};

// The device's own arrays, which the first and last jobs of each step keep.
struct StepState {
  Cursor* cursors;
  int* positions;
  int* cache_slots;  // [groups, tokens]
  int* sampled;      // by row

  StepState(Carver& memory, const Limits& limits, int groups);

  Batch batch(const StepInputs& inputs, const StepShape& shape, int group) const;
  BeginStep begin(const StepInputs& inputs, const StepShape& shape, int* history) const;
  AcceptTokens accept(const StepInputs& inputs, const StepShape& shape, int* report) const;
};

}  // namespace expertly
