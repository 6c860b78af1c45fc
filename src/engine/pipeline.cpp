#include "engine/pipeline.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace expertly {
namespace {

int kept_drafts_of(std::span<const Chunk> chunks, size_t index, const StepResults& results) {
  return chunks[index].drafts() > 0 ? results.kept_drafts[index] : 0;
}

Finish finish_of(const Sequence& sequence) {
  if (std::ranges::binary_search(sequence.params.stop_token_ids, sequence.tokens.back())) return Finish::stop;
  return sequence.length() >= sequence.max_length ? Finish::length : Finish::running;
}

}  // namespace

int64_t Pipeline::submit(Sequence sequence) {
  const Lock lock(state_);
  sequence.id = next_id_;
  if (!attention_ || attention_->place(sequence)) {
    if (groups_) groups_->join(sequence);
    scheduler_.add(std::move(sequence));
  }
  return next_id_++;
}

void Pipeline::allow_tokens(int64_t request, std::vector<int32_t> mask) {
  const Lock lock(state_);
  Sequence* sequence = scheduler_.find(request);
  if (!sequence) return;  // it has just ended, or another attention group has it
  EX_CHECK(sequence->params.masked, "request {} was not submitted as masked", request);
  EX_CHECK(sequence->mask.empty(), "request {} already has a mask for its next token", request);
  EX_CHECK(sequence->needs_mask(sequence->length()),
           "request {} takes no mask until its output has {} tokens", request, sequence->unmasked_tokens);
  sequence->mask = std::move(mask);
}

void Pipeline::defer_masks(int64_t request, int tokens) {
  const Lock lock(state_);
  if (Sequence* sequence = scheduler_.find(request))
    sequence->unmasked_tokens = max(sequence->unmasked_tokens, tokens);
}

void Pipeline::cancel(int64_t request) {
  const Lock lock(state_);
  scheduler_.remove(request);
  if (attention_) attention_->remove(request);
}

void Pipeline::set_draft_tokens(std::optional<int> count) {
  const Lock lock(state_);
  draft_tokens_ = count;
}

std::vector<Generated> Pipeline::step(int64_t weight_version) {
  const Lock turn(stepping_);
  Lock lock(state_);
  stalled_ = in_flight_.empty();
  std::vector<Generated> events;
  try {
    if (attention_) {
      // A meeting waits for the device anyway, so only one step is under way.
      events = collect_all(lock);
      std::vector<Chunk> chunks = paused_ ? std::vector<Chunk>() : plan();
      events = meet(chunks, std::move(events));
      if (!attention_->shapes().empty()) launch(std::move(chunks), weight_version);
      return events;
    }
    while (!paused_ && in_flight_.size() < 2) {
      std::vector<Chunk> chunks = plan();
      if (chunks.empty()) break;
      launch(std::move(chunks), weight_version);
    }
  } catch (...) {
    drop_everything();
    throw;
  }
  if (!in_flight_.empty()) collect(lock, events);
  return events;
}

void Pipeline::launch(std::vector<Chunk> chunks, int64_t weight_version) {
  if (!in_flight_.empty()) experts_.settle();  // this launch may overwrite the last results
  std::function<StepResults()> wait =
      executor_.launch(chunks, attention_ ? attention_->shapes() : std::span<const StepShape>());
  experts_.settle();
  for (const Chunk& chunk : chunks) {
    if (chunk.kind != Chunk::Kind::prefill) continue;
    for (int position = chunk.begin; position < chunk.end; position += kPageTokens)
      experts_.reserve(chunk.sequence->slot(position));
  }
  in_flight_.push_back({std::move(chunks), std::move(wait), weight_version});
  ++totals_.steps;
  stalled_ = false;
}

// Returns every attention group's events. `chunks` is this group's next step.
std::vector<Generated> Pipeline::meet(std::span<const Chunk> chunks, std::vector<Generated> events) {
  if (!attention_) return events;
  AttentionGroups::Plan plan;
  if (!chunks.empty()) {
    plan.shape = StepShape::of(chunks, limits_);
    if (const int decoding = scheduler_.decode_load().sequences; decoding > 0)
      plan.drafts = std::clamp(limits_.verified_tokens() / decoding - 1, 0, choose_drafts());
  }
  return attention_->meet(plan, own_stats(), std::move(events));
}

int Pipeline::choose_drafts() const {
  return draft_tokens_ ? *draft_tokens_ : policy_.choose(scheduler_.decode_load());
}

std::vector<Chunk> Pipeline::plan() {
  const int drafts = attention_ && attention_->drafts() ? *attention_->drafts() : choose_drafts();
  std::vector<Chunk> chunks = scheduler_.plan(limits_.step_tokens, drafts);
  for (const Chunk& chunk : chunks) {
    if (chunk.max_kept > 0) chunk.sequence->hint = GroupTexts::hint(*chunk.sequence);
  }
  return chunks;
}

// Waits for the oldest step, and takes its results.
void Pipeline::collect(Lock& lock, std::vector<Generated>& events) {
  const InFlightStep step = std::move(in_flight_.front());
  in_flight_.pop_front();
  try {
    lock.unlock();
    const StepResults results = step.wait();
    lock.lock();
    log_experts(step.chunks, results);
    events.reserve(events.size() + step.chunks.size());
    const size_t first = events.size();
    for (size_t i = 0; i < step.chunks.size(); ++i) {
      if (!step.chunks[i].stale())
        receive(step.chunks[i], kept_drafts_of(step.chunks, i, results), results.rows, events);
    }
    for (Generated& event : std::span(events).subspan(first)) event.weight_version = step.weight_version;
    policy_.end_step();
  } catch (...) {
    if (!lock) lock.lock();
    drop_everything();
    throw;
  }
}

std::vector<Generated> Pipeline::collect_all(Lock& lock) {
  std::vector<Generated> events;
  while (!in_flight_.empty()) collect(lock, events);
  return events;
}

// A stale chunk's pages may be in the prefix cache, so its experts are stored too.
void Pipeline::log_experts(std::span<const Chunk> chunks, const StepResults& results) {
  if (experts_.ids_per_token() == 0) return;
  std::vector<ExpertLog::Token> tokens;
  size_t first = 0;
  for (size_t i = 0; i < chunks.size(); first += chunks[i++].tokens) {
    const size_t kept = chunks[i].tokens - chunks[i].drafts() + kept_drafts_of(chunks, i, results);
    for (size_t token = first; token < first + kept; ++token) {
      tokens.push_back({results.cache_slots[token], results.experts + token * experts_.ids_per_token(),
                        !chunks[i].stale()});
    }
  }
  experts_.add(std::move(tokens));
}

void Pipeline::receive(const Chunk& chunk, int kept_drafts, const SampledRows& rows,
                       std::vector<Generated>& events) {
  Sequence& sequence = *chunk.sequence;
  const int first_drawn = chunk.first_row + chunk.rows - (chunk.samples ? chunk.drafts() + 1 : 0);
  const int end = first_drawn + (chunk.samples ? kept_drafts + 1 : 0);
  Finish finish = Finish::running;
  for (int row = chunk.first_row;
       row < end && finish == Finish::running && chunk.end > sequence.first_output(); ++row) {
    if (const float logprob = rows.samples[row].logprob; !std::isfinite(logprob))
      return fail_request(sequence, chunk.samples ? sequence.length() : chunk.end, logprob, events);
    if (row < first_drawn) {
      rows.add_score(row, sequence);
    } else {
      finish = events.emplace_back(take_token(sequence, rows, row)).finish;
    }
  }
  totals_.drafted_tokens += chunk.max_kept;
  totals_.accepted_tokens += kept_drafts;
  if (finish == Finish::running) policy_.observe(chunk.repeats, chunk.max_kept, kept_drafts);
  GroupTexts::extend(sequence);
  scheduler_.complete(chunk, kept_drafts);
  if (finish != Finish::running) scheduler_.remove(sequence.id);
}

Generated Pipeline::take_token(Sequence& sequence, const SampledRows& rows, int row) {
  Generated event = rows.event(row, sequence);
  for (; sequence.params.return_experts && sequence.reported < sequence.length(); ++sequence.reported) {
    const std::span<const uint16_t> ids = experts_.at(sequence.slot(sequence.reported));
    event.experts.insert(event.experts.end(), ids.begin(), ids.end());
  }
  if (sequence.length() == sequence.prompt_tokens) {
    event.cached_tokens = sequence.run.cached_tokens;
    event.queue_seconds = sequence.queued.count();
    totals_.prompt_tokens += sequence.prompt_tokens;
    totals_.cached_tokens += event.cached_tokens;
  }
  sequence.tokens.push_back(event.token);
  event.finish = finish_of(sequence);
  if (sequence.params.max_tokens == 0) {  // only the prompt was wanted
    event.token = -1;
    event.finish = Finish::length;
  } else {
    ++totals_.generated_tokens;
  }
  return event;
}

// A NaN can spread backwards within an attention tile, so the sequence's pages leave the prefix cache, and
// one that started from cached pages is tried again on its own before it is blamed.
void Pipeline::fail_request(Sequence& sequence, int length, float logprob, std::vector<Generated>& events) {
  if (std::isnan(logprob)) {
    scheduler_.forget_pages_of(sequence);
    if (sequence.run.cached_tokens > 0) {
      sequence.uses_prefix_cache = false;
      return scheduler_.retract(sequence);
    }
  }
  events.push_back(
      {.request = sequence.id,
       .finish = Finish::error,
       .error = std::isnan(logprob)
                    ? fmt::format("the model's logits are not finite after {} tokens", length)
                    : fmt::format(
                          "no token has a finite logit after {} tokens, given the mask, bias and penalties",
                          length)});
  scheduler_.remove(sequence.id);
}

// After a failed step, no page can be trusted.
void Pipeline::drop_everything() {
  experts_.settle();
  for (const int64_t id : scheduler_.ids()) scheduler_.remove(id);
  if (attention_) attention_->remove_all();
  flush();
}

void Pipeline::flush() {
  scheduler_.flush();
  if (attention_) attention_->flush();
}

std::vector<Generated> Pipeline::pause(Pause mode, int64_t weight_version) {
  const Lock turn(stepping_);
  Lock lock(state_);
  std::vector<Generated> events = collect_all(lock);
  paused_ = true;
  if (mode == Pause::retract) scheduler_.retract_all();
  if (mode == Pause::abort) {
    for (const int64_t id : scheduler_.ids()) {
      scheduler_.remove(id);
      events.push_back({.request = id, .finish = Finish::abort, .weight_version = weight_version});
    }
  }
  return meet({}, std::move(events));
}

void Pipeline::resume() {
  const Lock lock(state_);
  paused_ = false;
}

bool Pipeline::paused() const {
  const Lock lock(state_);
  return paused_;
}

bool Pipeline::busy() const {
  const Lock lock(state_);
  return has_requests();
}

bool Pipeline::stalled() const {
  const Lock lock(state_);
  return stalled_;
}

void Pipeline::flush_cache() {
  const Lock lock(state_);
  flush();
}

void Pipeline::quiesce(const char* action, bool keeps_kv) {
  const Lock turn(stepping_);
  Lock lock(state_);
  EX_CHECK(paused_ || !has_requests(),
           "cannot {} while requests are unfinished: pause the engine, or finish or cancel them", action);
  collect_all(lock);  // only stale chunks are left, and they give no events
  if (!keeps_kv) scheduler_.retract_all();
  flush();
  meet({}, {});
}

void Pipeline::read_alone(const char* action, const std::vector<int>& tokens,
                          std::span<const int> step_tokens,
                          const std::function<void(const Chunk&, const StepResults&)>& done) {
  const Lock turn(stepping_);
  Lock lock(state_);
  EX_CHECK(!has_requests(), "cannot {} while requests are unfinished: finish or cancel them first", action);
  collect_all(lock);
  experts_.settle();
  const int length = static_cast<int>(tokens.size());
  const int64_t id = -1;  // requests' own are consecutive, so another process can foretell them
  scheduler_.add({.id = id,
                  .tokens = tokens,
                  .prompt_tokens = length,
                  .max_length = length + 1,
                  .params = {.prompt_logprobs = 0},
                  .uses_prefix_cache = false});
  try {
    for (int read = 0; read < length;) {
      const std::vector<Chunk> chunks = scheduler_.plan(step_tokens.front());
      done(chunks.front(), executor_.launch(chunks, {})());
      read = chunks.front().end;
      if (step_tokens.size() > 1) step_tokens = step_tokens.subspan(1);
    }
  } catch (...) {
    drop_everything();
    throw;
  }
  scheduler_.remove(id);
}

EngineStats Pipeline::own_stats() const {
  EngineStats stats = totals_;
  scheduler_.report(stats);
  return stats;
}

EngineStats Pipeline::stats() const {
  const Lock lock(state_);
  EngineStats stats = attention_ ? attention_->stats() : own_stats();
  stats.steps = totals_.steps;
  return stats;
}

std::vector<int64_t> Pipeline::expert_load(bool reset) {
  const Lock lock(state_);
  return attention_ ? attention_->sum(experts_.load(reset)) : experts_.load(reset);
}

}  // namespace expertly
