// Decides which tokens each step reads, and which pages hold them. It knows nothing of models or devices.
#pragma once

#include "engine/sequence.h"

namespace expertly {

// First come, first served. When pages run out, the newest sequence gives up its own and starts again later;
// the oldest fits alone, so it always advances.
//
// Steps run in the order of their planning, so a page may be given away, or shared, while a step that writes
// it is still under way. At most one step may be unfinished when the next is planned.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), pool_(limits.pages) {}

  void add(Sequence sequence);
  Sequence* find(int64_t id) const;
  void remove(int64_t id);
  std::vector<int64_t> ids() const;  // the oldest first
  bool busy() const { return !places_.empty(); }

  // The next step, of at most `budget` tokens. The caller must run it.
  std::vector<Chunk> plan(int budget);

  // Notes that a chunk, which is not stale, has run and gave this token if it samples.
  void complete(const Chunk& chunk, int token);

  // Sends running sequences back to wait, without their pages.
  void retract(Sequence& sequence);
  void retract_all();

  // Empties the prefix cache, and keeps out of it whatever the running sequences go on to write.
  void flush();
  void forget_pages_of(const Sequence& sequence);

  void report(EngineStats& stats) const;

 private:
  using Queue = std::list<std::shared_ptr<Sequence>>;

  bool admit();
  bool make_room(Sequence& sequence, int length);
  void publish(Sequence& sequence, int length);
  void end_run(Sequence& sequence);

  Limits limits_;
  PagePool pool_;
  Queue running_, waiting_;
  std::unordered_map<int64_t, Queue::iterator> places_;
  int64_t preemptions_ = 0;
};

}  // namespace expertly
