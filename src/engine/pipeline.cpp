#include "engine/pipeline.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace expertly {
namespace {

TopLogprobs top_logprobs(const StepResults& results, int row, int count) {
  TopLogprobs top;
  for (const Sample& sample : std::span(results.likeliest + row * SampleOp::kMaxLikeliest, count))
    top.emplace_back(sample.token, sample.logprob);
  return top;
}

Finish finish_of(const Sequence& sequence) {
  if (std::ranges::binary_search(sequence.params.stop_token_ids, sequence.tokens.back())) return Finish::stop;
  return sequence.length() >= sequence.max_length ? Finish::length : Finish::running;
}

}  // namespace

int64_t Pipeline::submit(Sequence sequence) {
  const Lock lock(state_);
  sequence.id = next_id_;
  scheduler_.add(std::move(sequence));
  return next_id_++;
}

void Pipeline::allow_tokens(int64_t request, std::vector<int32_t> mask) {
  const Lock lock(state_);
  Sequence* sequence = scheduler_.find(request);
  if (!sequence) return;  // it has just ended
  EX_CHECK(sequence->params.masked, "request {} was not submitted as masked", request);
  EX_CHECK(sequence->mask.empty(), "request {} already has a mask for its next token", request);
  sequence->mask = std::move(mask);
}

void Pipeline::cancel(int64_t request) {
  const Lock lock(state_);
  scheduler_.remove(request);
}

std::vector<Generated> Pipeline::step(int64_t weight_version) {
  const Lock turn(stepping_);
  Lock lock(state_);
  try {
    while (!paused_ && flights_.size() < 2) {
      std::vector<Chunk> chunks = scheduler_.plan(limits_.step_tokens);
      if (chunks.empty()) break;
      std::function<StepResults()> wait = executor_.launch(chunks);
      flights_.push_back({std::move(chunks), std::move(wait), weight_version});
      ++totals_.steps;
    }
  } catch (...) {
    drop_everything();
    throw;
  }
  std::vector<Generated> events;
  if (!flights_.empty()) land(lock, events);
  return events;
}

// Waits for the oldest step, and takes its results.
void Pipeline::land(Lock& lock, std::vector<Generated>& events) {
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  try {
    lock.unlock();
    const StepResults results = flight.wait();
    lock.lock();
    log_experts(flight.chunks, results);
    events.reserve(events.size() + flight.chunks.size());
    for (const Chunk& chunk : flight.chunks) {
      std::optional<Generated> event = chunk.stale() ? std::nullopt : receive(chunk, results);
      if (!event) continue;
      event->weight_version = flight.weight_version;
      if (event->finish != Finish::running) scheduler_.remove(event->request);
      events.push_back(std::move(*event));
    }
  } catch (...) {
    if (!lock) lock.lock();
    drop_everything();
    throw;
  }
}

std::vector<Generated> Pipeline::land_all(Lock& lock) {
  std::vector<Generated> events;
  while (!flights_.empty()) land(lock, events);
  return events;
}

// A stale chunk's pages may be in the prefix cache, so its experts are stored too.
void Pipeline::log_experts(std::span<const Chunk> chunks, const StepResults& results) {
  size_t token = 0;
  for (const Chunk& chunk : chunks) {
    for (const size_t end = token + chunk.tokens(); token < end; ++token) {
      const uint16_t* ids = results.experts + token * experts_.ids_per_token();
      experts_.store(results.cache_slots[token], ids);
      if (!chunk.stale()) experts_.count(ids);
    }
  }
}

std::optional<Generated> Pipeline::receive(const Chunk& chunk, const StepResults& results) {
  Sequence& sequence = *chunk.sequence;
  Sequence::Run& run = sequence.run;
  const SamplingParams& params = sequence.params;
  const int last_row = chunk.first_row + chunk.rows - 1;
  for (int row = chunk.first_row; row <= last_row && chunk.end > sequence.first_output(); ++row) {
    const float logprob = results.samples[row].logprob;
    if (!std::isfinite(logprob)) return fail_request(chunk, logprob);
    if (row == last_row && chunk.samples) break;
    run.prompt_logprobs.push_back(logprob);
    if (*params.prompt_logprobs > 0)
      run.prompt_top_logprobs.push_back(top_logprobs(results, row, *params.prompt_logprobs));
  }
  const Sample sample = results.samples[last_row];
  scheduler_.complete(chunk, sample.token);
  if (!chunk.samples) return {};

  Generated event{.request = sequence.id,
                  .token = sample.token,
                  .logprob = sample.logprob,
                  .finish = finish_of(sequence),
                  .top_logprobs = top_logprobs(results, last_row, params.top_logprobs)};
  for (; params.return_experts && sequence.reported < chunk.end; ++sequence.reported) {
    const std::span<const uint16_t> ids = experts_.at(sequence.slot(sequence.reported));
    event.experts.insert(event.experts.end(), ids.begin(), ids.end());
  }
  if (chunk.end == sequence.prompt_tokens) {
    event.cached_tokens = run.borrowed;
    event.prompt_logprobs = std::move(run.prompt_logprobs);
    event.prompt_top_logprobs = std::move(run.prompt_top_logprobs);
    totals_.prompt_tokens += sequence.prompt_tokens;
    totals_.cached_tokens += run.borrowed;
  }
  if (params.max_tokens == 0) {  // only the prompt was wanted
    event.token = -1;
    event.finish = Finish::length;
  } else {
    ++totals_.generated_tokens;
  }
  return event;
}

// A NaN can spread backwards within an attention tile, so the sequence's pages leave the prefix cache, and
// one that borrowed pages is tried again on its own before it is blamed.
std::optional<Generated> Pipeline::fail_request(const Chunk& chunk, float logprob) {
  Sequence& sequence = *chunk.sequence;
  Generated event{.request = sequence.id, .finish = Finish::error};
  if (!std::isnan(logprob)) {
    event.error = fmt::format(
        "no token has a finite logit after {} tokens, given the mask, bias and penalties", chunk.end);
    return event;
  }
  scheduler_.forget_pages_of(sequence);
  if (sequence.run.borrowed > 0) {
    sequence.uses_prefix_cache = false;
    scheduler_.retract(sequence);
    return {};
  }
  event.error = fmt::format("the model's logits are not finite after {} tokens", chunk.end);
  return event;
}

// After a failed step, no page can be trusted.
void Pipeline::drop_everything() {
  for (const int64_t id : scheduler_.ids()) scheduler_.remove(id);
  scheduler_.flush();
}

std::vector<Generated> Pipeline::pause(Pause mode, int64_t weight_version) {
  const Lock turn(stepping_);
  Lock lock(state_);
  std::vector<Generated> events = land_all(lock);
  paused_ = true;
  if (mode == Pause::retract) scheduler_.retract_all();
  if (mode == Pause::abort) {
    for (const int64_t id : scheduler_.ids()) {
      scheduler_.remove(id);
      events.push_back({.request = id, .finish = Finish::abort, .weight_version = weight_version});
    }
  }
  return events;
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
  return scheduler_.busy();
}

void Pipeline::flush_cache() {
  const Lock lock(state_);
  scheduler_.flush();
}

void Pipeline::quiesce(const char* action, bool keeps_kv) {
  const Lock turn(stepping_);
  Lock lock(state_);
  EX_CHECK(paused_ || !scheduler_.busy(),
           "cannot {} while requests are unfinished: pause the engine, or finish or cancel them", action);
  land_all(lock);  // only stale chunks are left, and they give no events
  if (!keeps_kv) scheduler_.retract_all();
  scheduler_.flush();
}

void Pipeline::read_alone(const char* action, const std::vector<int>& tokens,
                          std::span<const int> step_tokens,
                          const std::function<void(const Chunk&, const StepResults&)>& done) {
  const Lock turn(stepping_);
  Lock lock(state_);
  EX_CHECK(!scheduler_.busy(), "cannot {} while requests are unfinished: finish or cancel them first",
           action);
  land_all(lock);
  const int length = static_cast<int>(tokens.size());
  const int64_t id = next_id_++;
  scheduler_.add({.id = id,
                  .tokens = tokens,
                  .prompt_tokens = length,
                  .max_length = length + 1,
                  .params = {.prompt_logprobs = 0},
                  .uses_prefix_cache = false});
  try {
    for (int read = 0; read < length;) {
      const std::vector<Chunk> chunks = scheduler_.plan(step_tokens.front());
      done(chunks.front(), executor_.launch(chunks)());
      read = chunks.front().end;
      if (step_tokens.size() > 1) step_tokens = step_tokens.subspan(1);
    }
  } catch (...) {
    drop_everything();
    throw;
  }
  scheduler_.remove(id);
}

EngineStats Pipeline::stats() const {
  const Lock lock(state_);
  EngineStats stats = totals_;
  scheduler_.report(stats);
  return stats;
}

std::vector<int64_t> Pipeline::expert_load(bool reset) {
  const Lock lock(state_);
  return experts_.load(reset);
}

}  // namespace expertly
