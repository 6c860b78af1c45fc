// From a request's sampling parameters to the sampler's rules, and from the sampler's rows back to events.
#pragma once

#include <algorithm>

#include "engine/sequence.h"
#include "ops/sample_op.h"

namespace expertly {

// Appends to a step's lists of any length.
class WordWriter {
 public:
  explicit WordWriter(int* words) : words_(words), end_(words) {}

  int place() const { return static_cast<int>(end_ - words_); }
  const int* end() const { return end_; }

  // Returns where the list starts.
  int append(std::span<const int> list) {
    const int start = place();
    end_ = std::ranges::copy(list, end_).out;
    return start;
  }

 private:
  int* words_;
  int* end_;
};

// Whether a bias, a penalty, a bad word or a mask applies to the chunk.
bool adjusts_logits(const Chunk& chunk);

// The most words that one chunk's rules append.
size_t max_rule_words(int vocab);

// A rule for each of the chunk's rows, without its position and place. `history` is where the sequence's
// block table of group 0 starts among the words.
void write_rules(const Chunk& chunk, int history, WordWriter& writer, SampleRule* rules);

// What the sampler gave for a step, by row.
struct SampledRows {
  const Sample* samples;
  const SampleRule* rules;  // the host's copies, whose reports have been filled
  int vocab;

  // Adds a row that scored a token of the prompt to the sequence's run.
  void add_score(int row, Sequence& sequence) const;

  // A row that drew a token. The first token's event takes the prompt's scores with it.
  Generated event(int row, Sequence& sequence) const;
};

}  // namespace expertly
