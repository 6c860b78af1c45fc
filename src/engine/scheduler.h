// Decides which tokens each step reads. It knows nothing of models or devices.
#pragma once

#include <deque>

#include "engine/cache_manager.h"
#include "engine/draft_policy.h"

namespace expertly {

// First come, first served, but for short prompts. When pages run out, the newest sequence is preempted: it
// gives up its own, and starts again later. The oldest fits alone, so it always advances. At most one step
// may be unfinished when the next is planned.
class Scheduler {
 public:
  Scheduler(const CacheLayout& layout, const Limits& limits);

  void add(Sequence sequence);
  Sequence* find(int64_t id) const;
  void remove(int64_t id);
  std::vector<int64_t> ids() const;  // the oldest first
  bool busy() const { return !places_.empty(); }
  DecodeLoad decode_load() const;

  // The next step, of at most `budget` tokens, with its decode chunks first. Those all have the same number
  // of drafts, which is at most `drafts`. The caller must run the step.
  std::vector<Chunk> plan(int budget, int drafts = 0);

  // Notes that a chunk, which is not stale, has run, and that the tokens it drew have joined its sequence.
  void complete(const Chunk& chunk, int kept_drafts);

  // Sends running sequences back to wait, without their pages.
  void retract(Sequence& sequence);
  void retract_all();

  // Empties the prefix cache, and keeps out of it whatever the running sequences go on to write.
  void flush();
  void forget_pages_of(const Sequence& sequence) { cache_.forget(sequence); }

  void report(EngineStats& stats) const;

 private:
  using Queue = std::list<std::shared_ptr<Sequence>>;

  std::optional<Chunk> plan_decode(const std::shared_ptr<Sequence>& sequence, int drafts);
  std::optional<Chunk> plan_prefill(const std::shared_ptr<Sequence>& sequence, int budget);
  CacheManager::Admission admit(Queue::iterator place);
  const Sequence* admit_out_of_turn(int budget);
  bool make_room(Sequence& sequence, int end);
  void end_run(Sequence& sequence);

  Limits limits_;
  CacheManager cache_;
  Queue running_, waiting_;
  std::unordered_map<int64_t, Queue::iterator> places_;
  std::vector<int> free_cursors_;
  std::deque<int64_t> short_prompts_;  // that joined a queue; some may have left it
  int64_t steps_ = 0, preemptions_ = 0;
};

}  // namespace expertly
