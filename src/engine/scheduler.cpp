#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>

namespace expertly {

using Admission = CacheManager::Admission;

Scheduler::Scheduler(const CacheLayout& layout, const Limits& limits)
    : limits_(limits), cache_(layout, limits), free_cursors_(limits.sequences) {
  std::iota(free_cursors_.rbegin(), free_cursors_.rend(), 0);
}

void Scheduler::add(Sequence sequence) {
  const int64_t id = sequence.id;
  sequence.arrival_step = steps_;
  cache_.touch_snapshot(sequence);
  if (!waiting_.empty() && sequence.length() <= kPageTokens) short_prompts_.push_back(id);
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

DecodeLoad Scheduler::decode_load() const {
  DecodeLoad load;
  for (const auto& sequence : running_) {
    if (!sequence->run.decoding) continue;
    ++load.sequences;
    load.unmasked[sequence->repeats] += !sequence->needs_mask(sequence->next_draw());
    load.tokens += sequence->run.computed_tokens;
  }
  return load;
}

// Sequences are served from the oldest, so one that is preempted has no chunk in this step.
std::vector<Chunk> Scheduler::plan(int budget, int drafts) {
  cache_.begin_step();
  int decoding = 0;
  for (const auto& sequence : running_) {
    cache_.slide_windows(*sequence);
    decoding += sequence->run.decoding;
  }
  // Decoding has the first claim on the budget, and a prefill can always read one token.
  const int prefilling = static_cast<int>(running_.size()) - decoding;
  drafts = std::clamp(min(budget - prefilling, limits_.verified_tokens()) / max(decoding, 1) - 1, 0, drafts);

  std::vector<Chunk> chunks;
  chunks.reserve(running_.size());
  ++steps_;
  const Sequence* overtaker = admit_out_of_turn((budget - decoding * (drafts + 1)) / 2);
  const auto serve = [&](const std::shared_ptr<Sequence>& sequence) {
    decoding -= sequence->run.decoding;
    if (sequence.get() == overtaker) overtaker = nullptr;
    const int promised = decoding * (drafts + 1) + (overtaker ? overtaker->length() : 0);
    std::optional<Chunk> chunk =
        sequence->run.decoding ? plan_decode(sequence, drafts) : plan_prefill(sequence, budget - promised);
    if (!chunk) return;
    budget -= chunk->tokens;
    chunks.push_back(std::move(*chunk));
  };
  const int64_t preempted = preemptions_;
  for (auto next = running_.begin(); next != running_.end(); ++next) {
    serve(*next);
    if (!(*next)->run.active) break;  // it gave way itself, as all after it had
  }
  while (preemptions_ == preempted && budget > 0 && !waiting_.empty()) {
    const Admission admission = admit(waiting_.begin());
    if (admission == Admission::no_room) break;
    if (admission == Admission::now) serve(running_.back());
  }

  std::ranges::stable_partition(chunks, &Chunk::decodes);
  for (int rows = 0; Chunk& chunk : chunks) {
    chunk.first_row = rows;
    rows += chunk.rows;
  }
  return chunks;
}

std::optional<Chunk> Scheduler::plan_decode(const std::shared_ptr<Sequence>& sequence, int drafts) {
  Sequence::Run& run = sequence->run;
  const int begin = run.computed_tokens;
  // The last token is never read, since nothing follows it.
  const int end = min(begin + run.pending_drafts + drafts + 1, sequence->max_length - 1);
  if (end <= begin || sequence->awaits_mask() || !make_room(*sequence, end)) return {};

  // A mask or an early bias holds for one position only.
  const bool keeps_drafts = sequence->mask.empty() && !sequence->needs_mask(sequence->next_draw() + drafts) &&
                            !sequence->is_early(begin + 1);
  Chunk chunk{.sequence = sequence,
              .run = sequence->runs_ended,
              .kind = Chunk::Kind::decode,
              .begin = begin,
              .end = end,
              .tokens = drafts + 1,
              .rows = drafts + 1,
              .samples = true,
              .max_kept = keeps_drafts ? drafts : 0,
              .repeats = sequence->repeats};
  chunk.state = cache_.plan_state(chunk);
  ++run.computed_tokens;
  ++run.pending_samples;
  run.pending_drafts += chunk.max_kept;
  return chunk;
}

std::optional<Chunk> Scheduler::plan_prefill(const std::shared_ptr<Sequence>& sequence, int budget) {
  Sequence::Run& run = sequence->run;
  const int begin = run.computed_tokens;
  // Reading the last token draws the next.
  const int readable =
      sequence->length() - (sequence->awaits_mask() || sequence->length() >= sequence->max_length);
  const int wanted = cache_.end_of_prefill(*sequence, begin + min(readable - begin, budget));
  if (wanted <= begin || !make_room(*sequence, begin + 1)) return {};

  const int end = cache_.reserve(*sequence, wanted);
  Chunk chunk{.sequence = sequence,
              .run = sequence->runs_ended,
              .begin = begin,
              .end = end,
              .tokens = end - begin,
              .rows = max(end - max(begin, sequence->first_output()), 1),
              .samples = end == sequence->length()};
  chunk.state = cache_.plan_state(chunk);
  run.computed_tokens = end;
  run.decoding = chunk.samples;
  run.pending_samples += chunk.samples;
  // Publishing now lets others with this prompt follow even in this step. A step of single tokens is the
  // exception: its fused kernel writes and reads entries together.
  if (chunk.tokens > 1) cache_.publish(*sequence, end);
  return chunk;
}

// A short prompt need not wait for the prefill of requests that came in earlier steps. One may pass in each
// step, and only so many may pass any one request.
const Sequence* Scheduler::admit_out_of_turn(int budget) {
  constexpr int kMaxOvertaken = 16;
  for (; !short_prompts_.empty(); short_prompts_.pop_front()) {
    const Sequence* sequence = find(short_prompts_.front());
    if (!sequence || sequence->run.active || sequence->runs_ended > 0) continue;
    Sequence& first = *waiting_.front();
    if (sequence->arrival_step <= first.arrival_step || sequence->length() > budget) continue;
    if (first.overtaken == kMaxOvertaken || admit(places_.at(sequence->id)) == Admission::no_room) break;
    ++first.overtaken;
    return sequence;
  }
  return nullptr;
}

Admission Scheduler::admit(Queue::iterator place) {
  if (free_cursors_.empty()) return Admission::no_room;
  Sequence& sequence = **place;
  // Without room for the others to grow, the newcomer would soon be preempted.
  const Admission admission = cache_.admit(sequence, ceil_div(static_cast<int>(running_.size()), 4));
  if (admission == Admission::no_room) return admission;
  sequence.run.active = true;
  sequence.run.cursor = free_cursors_.back();
  free_cursors_.pop_back();
  if (sequence.runs_ended == 0) sequence.queued = std::chrono::steady_clock::now() - sequence.submitted;
  running_.splice(running_.end(), waiting_, place);
  return admission;
}

// False if the sequence had to give way itself.
bool Scheduler::make_room(Sequence& sequence, int end) {
  while (cache_.reserve(sequence, end) < end) {
    retract(*running_.back());
    ++preemptions_;
    if (!sequence.run.active) return false;
  }
  return true;
}

void Scheduler::complete(const Chunk& chunk, int kept_drafts) {
  Sequence& sequence = *chunk.sequence;
  cache_.publish(sequence, chunk.samples ? sequence.length() - 1 : chunk.end);
  if (!chunk.samples) return;
  sequence.mask.clear();
  sequence.run.computed_tokens += kept_drafts;
  sequence.run.pending_drafts -= chunk.max_kept;
  --sequence.run.pending_samples;
}

void Scheduler::end_run(Sequence& sequence) {
  if (sequence.run.active) free_cursors_.push_back(sequence.run.cursor);
  cache_.release(sequence);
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
  cache_.forget_all();
  for (const auto& sequence : running_) sequence->run.cache.publishes = false;
}

void Scheduler::report(EngineStats& stats) const {
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.preemptions = preemptions_;
  cache_.report(stats);
}

}  // namespace expertly
