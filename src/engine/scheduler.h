// Decides which tokens each step reads. It knows nothing of models or devices.
#pragma once

#include <list>
#include <span>

#include "expertly/llm.h"

namespace expertly {

struct Limits {
  int step_tokens;
  int sequences;
  int pages;  // page 0 is kept for padding
};

struct Sequence {
  int64_t id = 0;
  std::vector<int> tokens;  // the prompt, then what was generated
  int max_length = 0;
  SamplingParams params;
  int cached = 0;  // tokens that have been read
  std::vector<int> pages;
  std::vector<int> experts;  // not yet handed out
};

// The next `tokens` unread tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int tokens;

  bool reaches_end() const { return sequence->cached + tokens == std::ssize(sequence->tokens); }
};

// First come, first served. A sequence gets all the pages that it could need when it starts, so it never
// has to give any back early.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits);

  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  void remove(int64_t id);
  bool busy() const { return !waiting_.empty() || !running_.empty(); }
  size_t free_pages() const { return free_pages_.size(); }

  std::vector<Chunk> next_step();

 private:
  bool admit();

  Limits limits_;
  std::list<Sequence> waiting_, running_;
  std::vector<int> free_pages_;
};

}  // namespace expertly
