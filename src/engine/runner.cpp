#include "engine/runner.h"

#include <algorithm>
#include <utility>

#include "engine/drafter.h"

namespace expertly {
namespace {

std::vector<int> tokens_of(std::span<const StepShape> groups) {
  std::vector<int> tokens(groups.size());
  std::ranges::transform(groups, tokens.begin(), &StepShape::tokens);
  return tokens;
}

bool of_one_size(std::span<const StepShape> groups) {
  const auto size = [](const StepShape& shape) {
    return std::tuple(shape.tokens, shape.verifying, shape.drafts);
  };
  return std::ranges::adjacent_find(groups, std::not_equal_to(), size) == groups.end();
}

}  // namespace

// Host memory. Each array has two halves, of step_tokens places each.
struct Runner::Pinned {
  std::byte* inputs[2];
  Sample* samples;
  int* kept_drafts;
  int* cache_slots;
  uint16_t* experts;

  Pinned(Carver& memory, const Decoder& decoder, const Limits& limits, int groups) {
    const size_t places = size_t{2} * limits.step_tokens;
    for (std::byte*& half : inputs)
      half = memory.take<std::byte>(StepInputs::max_bytes(limits, groups, decoder.spec().vocab_size));
    samples = memory.take<Sample>(places);
    kept_drafts = memory.take<int>(places);
    cache_slots = memory.take<int>(places);
    experts = memory.take<uint16_t>(places * decoder.experts_per_token());
  }
};

struct Runner::Work {
  std::byte* inputs;
  StepState state;
  bf16* hidden;
  int* experts;
  SamplerScratch sampler;
  Drafter drafter;
  std::byte* scratch;

  Work(Carver& memory, const Decoder& decoder, const Limits& limits, int groups)
      : inputs(memory.take<std::byte>(StepInputs::max_bytes(limits, groups, decoder.spec().vocab_size))),
        state(memory, limits, groups),
        hidden(memory.take<bf16>(size_t{1} * limits.step_tokens * decoder.spec().hidden_size)),
        experts(memory.take<int>(size_t{1} * limits.step_tokens * decoder.experts_per_token())),
        sampler(memory, head_rows(limits), decoder.spec().vocab_size),
        drafter(memory, decoder, limits),
        scratch(memory.rest()) {}
};

// The largest step is listed with no memory behind it, which measures it.
size_t Runner::work_bytes(const Decoder& decoder, const Limits& limits) {
  const int tokens = limits.step_tokens;
  Carver memory;
  const Work work(memory, decoder, limits, static_cast<int>(CacheLayout(decoder.caches()).groups().size()));
  const Batch batch{.tokens = tokens, .sequences = tokens, .decoding = tokens, .max_length = limits.context};
  Step step{.tokens = tokens,
            .sequence_count = limits.sequences,
            .caches = std::vector(decoder.caches().size(), CacheView{.batch = batch}),
            .hidden = work.hidden,
            .experts = work.experts};
  work.drafter.lend_memory(step);
  Program program;
  decoder.emit(program, step);
  const Sampling sampling{work.sampler, decoder.spec().vocab_size, head_rows(limits), true, nullptr, nullptr};
  const auto head = [&](int /*first*/, int rows, float* logits) {
    decoder.emit_head(program, step, nullptr, rows, logits);
  };
  sampling.emit(program, head_rows(limits), head, nullptr, nullptr, nullptr);
  work.drafter.measure(program, step, head_rows(limits));
  return memory.used() + decoder.backend().scratch_bytes(program);
}

Runner::Runner(Device device, const Decoder& decoder, const Limits& limits, bool batch_invariant)
    : runtime_(Runtime::of(device)),
      decoder_(decoder),
      layout_(decoder.caches()),
      limits_(limits),
      batch_invariant_(batch_invariant),
      stream_(runtime_.create_stream()),
      pinned_(runtime_.allocate_host(carved_size<Pinned>(decoder, limits, groups()))),
      reports_{{runtime_, limits.step_tokens, decoder.spec().vocab_size},
               {runtime_, limits.step_tokens, decoder.spec().vocab_size}},
      cache_(device, layout_.bytes(limits)),
      work_(device, work_bytes(decoder, limits)) {
  Carver memory(cache_.data());
  for (const CacheLayout::Pool& pool : layout_.pools()) {
    const int pages = layout_.pages_of(static_cast<int>(arrays_.size()), limits);
    std::vector<std::byte*>& arrays = arrays_.emplace_back();
    for (const size_t page_bytes : pool.arrays) arrays.push_back(memory.take<std::byte>(page_bytes * pages));
  }
}

Runner::Pinned Runner::pinned() const {
  Carver memory(pinned_.get());
  return {memory, decoder_, limits_, groups()};
}

Runner::Work Runner::work() const {
  Carver memory(work_.data());
  return {memory, decoder_, limits_, groups()};
}

void Runner::record(Program& program, Step& step) const {
  const size_t size = size_t{1} * step.tokens * decoder_.spec().hidden_size;
  blocks_->assign(4 * decoder_.spec().layers.size() * size, bf16(0.0F));
  step.observer = [this, &program, size, to = blocks_->data()](const bf16* x, const bf16* y) mutable {
    for (const bf16* from : {x, y}) {
      if (from)
        program.add(
            HostOp{[=, this](Stream stream) { runtime_.copy(to, from, sizeof(bf16) * size, stream); }});
      to += size;
    }
  };
}

void Runner::record_logits(Program& program, const float* logits, int rows) const {
  const int64_t vocab = decoder_.spec().vocab_size;
  for (int row = 0; row < rows && draft_logits_; ++row) {
    float* to = draft_logits_->emplace_back(vocab).data();
    program.add(HostOp{[=, this](Stream stream) {
      runtime_.copy(to, logits + row * vocab, sizeof(float) * vocab, stream);
    }});
  }
}

// The step of an attention group with no tokens, whose experts the others need.
Program Runner::serving(std::span<const StepShape> shapes) const {
  const Work work = this->work();
  Program program(work.scratch);
  work.drafter.serve(program, {}, shapes);
  for (const Layer& layer : decoder_.layers()) {
    if (layer.moe()) layer.moe()->serve(program, tokens_of(shapes));
  }
  return program;
}

Program Runner::program_of(const StepShape& shape, std::span<const StepShape> shapes) const {
  if (shape.tokens == 0) return serving(shapes);
  const Pinned results = pinned();
  const Work work = this->work();
  Carver memory(work.inputs);
  const StepInputs inputs(memory, shape, groups());
  const auto array_at = [&](const CacheLayout::Placement& place) { return arrays_[place.pool][place.array]; };
  auto* history = reinterpret_cast<int*>(array_at(layout_.token_ids()));

  Step step{.tokens = shape.tokens,
            .token_ids = inputs.token_ids,
            .history = history,
            .sequence_count = shape.sequences,
            .sequences = inputs.sequences,
            .verifying = shape.verifying,
            .drafts = shape.drafts,
            .batch_invariant = batch_invariant_,
            .hidden = work.hidden,
            .experts = work.experts,
            .group_tokens = tokens_of(shapes)};
  for (const CacheLayout::Placement& place : layout_.places()) {
    Batch batch = work.state.batch(inputs, shape, max(place.group, 0));
    batch.max_length = limits_.context;
    step.caches.push_back({array_at(place), layout_.pages_of(place.pool, limits_), batch});
  }
  work.drafter.lend_memory(step);

  Program program(work.scratch);
  if (blocks_) record(program, step);
  program.add(work.state.begin(inputs, shape, history));
  const Sampling sampling{
      work.sampler, decoder_.spec().vocab_size, head_rows(limits_), shape.adjusts, inputs.words, history};
  const Drafter::Context context{
      inputs,   work.state, step,
      sampling, history,    [&](int rows) { record_logits(program, work.sampler.logits, rows); },
      shapes};
  work.drafter.emit_drafts(program, context);
  work.drafter.serve(program, shape, shapes);
  decoder_.emit(program, step);
  const auto head = [&](int first, int rows, float* logits) {
    decoder_.emit_head(program, step, inputs.row_tokens + first, rows, logits);
  };
  sampling.emit(program, shape.rows, head, inputs.rules, results.samples, work.state.sampled);
  AcceptTokens accept = work.state.accept(inputs, shape, results.kept_drafts);
  accept.simulated_acceptance = simulated_acceptance_;
  program.add(accept);
  if (!bypasses_drafter_) work.drafter.emit_catch_up(program, context);
  const int top_k = decoder_.spec().moe.routing.top_k;
  program.add(ReportExperts{shape.tokens, decoder_.experts_per_token() / top_k, top_k, work.experts,
                            work.state.cache_slots, results.experts, results.cache_slots,
                            inputs.first_place});
  return program;
}

std::function<StepResults()> Runner::launch(std::span<const Chunk> chunks,
                                            std::span<const StepShape> shapes) {
  const Handle entered = runtime_.enter();
  const StepShape shape = shapes.empty() ? StepShape::of(chunks, limits_) : shapes[decoder_.ranks().group()];
  if (of_one_size(shapes)) shapes = {};
  const Pinned host = pinned();
  const int half = 1 - half_;
  const int place = half * limits_.step_tokens;
  Carver memory(host.inputs[half]);
  const StepInputs inputs(memory, shape, groups());
  const auto* end = static_cast<const std::byte*>(inputs.write(chunks, shape, place));
  reports_[half].assign(std::span(inputs.rules, shape.rows));
  // A copy engine between two steps would cost about 10 microseconds more.
  decoder_.backend().run(
      FetchBytes{work().inputs, host.inputs[half], static_cast<size_t>(end - host.inputs[half])},
      stream_.get());

  const auto enqueue = [this, shape, shapes] {
    decoder_.backend().run(program_of(shape, shapes), stream_.get());
  };
  if (shape.is_uniform() && shapes.empty() && !blocks_ && !draft_logits_ && decoder_.ranks().capturable()) {
    std::function<void()>& graph = graphs_[shape];
    if (!graph) graph = runtime_.capture(stream_.get(), enqueue);
    graph();
  } else {
    enqueue();
  }

  half_ = half;
  const StepResults results{{host.samples + place, inputs.rules, decoder_.spec().vocab_size},
                            host.kept_drafts + place,
                            host.cache_slots + place,
                            host.experts + int64_t{place} * decoder_.experts_per_token()};
  return [this, results, wait = runtime_.mark(stream_.get())] {
    const Handle entered = runtime_.enter();
    wait();
    decoder_.ranks().require_peers();
    return results;
  };
}

void Runner::copy_logits(int rows, float* to) const {
  const Handle entered = runtime_.enter();
  runtime_.copy(to, work().sampler.logits, sizeof(float) * rows * decoder_.spec().vocab_size, stream_.get());
  runtime_.synchronize(stream_.get());
}

void Runner::simulate_acceptance(float chance) {
  const Handle entered = runtime_.enter();
  simulated_acceptance_ = chance;
  graphs_.clear();
}

void Runner::bypass_drafter(bool bypass) {
  const Handle entered = runtime_.enter();
  if (std::exchange(bypasses_drafter_, bypass) != bypass) graphs_.clear();
}

void Runner::sleep() {
  cache_.release();
  work_.release();
}

void Runner::wake() {
  cache_.restore();
  work_.restore();
}

}  // namespace expertly
