#include "engine/scheduler.h"

#include <ranges>

namespace expertly {
namespace {

// How far the sequence can be read now. Reading its last token draws the next, which may need a mask.
int readable(const Sequence& sequence) {
  const int length = sequence.length() + sequence.run.pending;
  const bool lacks_mask = sequence.params.masked && (sequence.run.pending > 0 || sequence.mask.empty());
  return lacks_mask || length >= sequence.max_length ? length - 1 : length;
}

}  // namespace

void Scheduler::add(Sequence sequence) {
  const int64_t id = sequence.id;
  places_[id] = waiting_.insert(waiting_.end(), std::make_shared<Sequence>(std::move(sequence)));
}

Sequence* Scheduler::find(int64_t id) const {
  const auto found = places_.find(id);
  return found == places_.end() ? nullptr : found->second->get();
}

void Scheduler::remove(int64_t id) {
  const auto entry = places_.extract(id);
  if (!entry) return;
  Sequence& sequence = **entry.mapped();
  Queue& queue = sequence.run.active ? running_ : waiting_;
  end_run(sequence);
  queue.erase(entry.mapped());
}

std::vector<int64_t> Scheduler::ids() const {
  std::vector<int64_t> ids;
  for (const Queue* queue : {&running_, &waiting_}) {
    for (const auto& sequence : *queue) ids.push_back(sequence->id);
  }
  return ids;
}

// A sequence is admitted only when those before it have nothing left to read, so only the newest can be
// part-way through its prompt, and those that decode come first.
std::vector<Chunk> Scheduler::plan(int budget) {
  std::vector<Chunk> chunks;
  chunks.reserve(running_.size());
  int rows = 0;
  const auto take = [&](const std::shared_ptr<Sequence>& sequence) {
    Sequence::Run& run = sequence->run;
    const int begin = run.read;
    const int end = begin + min(readable(*sequence) - begin, budget);
    if (end <= begin) return true;
    if (!make_room(*sequence, end)) return false;
    const int own_rows = max(end - max(begin, sequence->first_output()), 1);
    const bool samples = end == sequence->length() + run.pending;
    chunks.push_back({sequence, sequence->runs_ended, begin, end, rows, own_rows,
                      run.pending > 0 ? run.pending_row : -1, samples});
    rows += own_rows;
    budget -= end - begin;
    run.read = end;
    run.pending += samples;
    run.pending_row = rows - 1;
    // At once, so that others with this prompt can follow even in this step.
    if (end - begin > 1) publish(*sequence, end);
    return true;
  };

  const int64_t preempted = preemptions_;
  for (auto next = running_.begin(); next != running_.end() && take(*next);) ++next;
  while (preemptions_ == preempted && budget > 0 && admit()) take(running_.back());
  return chunks;
}

bool Scheduler::admit() {
  if (waiting_.empty() || std::ssize(running_) >= limits_.sequences) return false;
  Sequence& sequence = *waiting_.front();
  const int skippable = sequence.uses_prefix_cache ? sequence.first_output() : 0;
  PagePool::Match match = pool_.match(std::span(sequence.tokens).first(skippable));
  const int shared = static_cast<int>(match.pages.size());
  const int fresh = ceil_div(sequence.length(), kPageTokens) - shared;
  // Without room for the others to grow, the newcomer would soon be preempted.
  const int headroom = ceil_div(static_cast<int>(running_.size()), 4);
  if (match.idle + fresh + headroom > pool_.available()) return false;

  for (const int page : match.pages) pool_.hold(page);
  for (int i = 0; i < fresh; ++i) match.pages.push_back(pool_.take());
  sequence.run = {.active = true,
                  .pages = std::move(match.pages),
                  .read = shared * kPageTokens,
                  .borrowed = shared * kPageTokens,
                  .publishes = sequence.uses_prefix_cache,
                  .published = shared,
                  .prefix = match.prefix};
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

// False if the sequence had to give way itself.
bool Scheduler::make_room(Sequence& sequence, int length) {
  if (std::ssize(sequence.run.pages) * kPageTokens >= length) return true;
  while (pool_.available() == 0) {
    retract(*running_.back());
    ++preemptions_;
    if (!sequence.run.active) return false;
  }
  sequence.run.pages.push_back(pool_.take());
  return true;
}

void Scheduler::publish(Sequence& sequence, int length) {
  Sequence::Run& run = sequence.run;
  for (; run.publishes && run.published < length / kPageTokens; ++run.published) {
    run.prefix = pool_.publish(run.pages[run.published], run.prefix,
                               std::span(sequence.tokens).subspan(run.published * kPageTokens));
  }
}

void Scheduler::complete(const Chunk& chunk, int token) {
  Sequence& sequence = *chunk.sequence;
  publish(sequence, chunk.end);
  if (!chunk.samples) return;
  sequence.tokens.push_back(token);
  sequence.mask.clear();
  --sequence.run.pending;
}

// The last pages go first, so that eviction shortens a prefix from its end.
void Scheduler::end_run(Sequence& sequence) {
  for (const int page : std::views::reverse(sequence.run.pages)) pool_.release(page);
  sequence.run = {};
  ++sequence.runs_ended;
}

void Scheduler::retract(Sequence& sequence) {
  end_run(sequence);
  waiting_.splice(waiting_.begin(), running_, places_.at(sequence.id));
}

void Scheduler::retract_all() {
  while (!running_.empty()) retract(*running_.back());
}

void Scheduler::flush() {
  pool_.forget_all();
  for (const auto& sequence : running_) sequence->run.publishes = false;
}

void Scheduler::forget_pages_of(const Sequence& sequence) {
  for (const int page : sequence.run.pages) pool_.forget(page);
}

void Scheduler::report(EngineStats& stats) const {
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.pages = limits_.pages - 1;
  stats.free_pages = pool_.free();
  stats.cached_pages = pool_.idle();
  stats.preemptions = preemptions_;
}

}  // namespace expertly
