#include "engine/runner.h"

namespace expertly {

// Host memory. Each array has two halves, of step_tokens places each.
struct Runner::Pinned {
  std::byte* inputs[2];
  Sample* samples;
  Sample* likeliest;
  uint16_t* experts;

  Pinned(Carver& memory, const Decoder& decoder, const Limits& limits) {
    const size_t places = size_t{2} * limits.step_tokens;
    for (std::byte*& half : inputs)
      half = memory.take<std::byte>(StepInputs::most_bytes(limits, decoder.spec().vocab_size));
    samples = memory.take<Sample>(places);
    likeliest = memory.take<Sample>(places * SampleOp::kMaxLikeliest);
    experts = memory.take<uint16_t>(places * decoder.experts_per_token());
  }
};

struct Runner::Work {
  std::byte* inputs;
  bf16* hidden;
  int* experts;
  float* logits;
  float* adjusted;
  Slice* slices;
  int* sampled;  // by row, for the next step
  std::byte* scratch;

  Work(Carver& memory, const Decoder& decoder, const Limits& limits) {
    const size_t tokens = limits.step_tokens;
    const size_t rows = head_rows(limits);
    const int vocab = decoder.spec().vocab_size;
    inputs = memory.take<std::byte>(StepInputs::most_bytes(limits, vocab));
    hidden = memory.take<bf16>(tokens * decoder.spec().hidden_size);
    experts = memory.take<int>(tokens * decoder.experts_per_token());
    logits = memory.take<float>(rows * vocab);
    adjusted = memory.take<float>(rows * vocab);
    slices = memory.take<Slice>(rows * 2 * slices_of(vocab));
    sampled = memory.take<int>(tokens);
    scratch = memory.rest();
  }
};

size_t Runner::page_bytes(const Decoder& decoder) { return decoder.page_bytes() + sizeof(int) * kPageTokens; }

size_t Runner::work_bytes(const Decoder& decoder, const Limits& limits) {
  return carved_size<Work>(decoder, limits) + decoder.scratch_bytes(limits.step_tokens, head_rows(limits));
}

Runner::Runner(Device device, const Decoder& decoder, const Limits& limits, bool batch_invariant)
    : runtime_(Runtime::of(device)),
      decoder_(decoder),
      limits_(limits),
      batch_invariant_(batch_invariant),
      stream_(runtime_.create_stream()),
      pinned_(runtime_.allocate_host(carved_size<Pinned>(decoder, limits))),
      cache_(device, page_bytes(decoder) * limits.pages),
      work_(device, work_bytes(decoder, limits)) {}

Runner::Pinned Runner::pinned() const {
  Carver memory(pinned_.get());
  return {memory, decoder_, limits_};
}

Runner::Work Runner::work() const {
  Carver memory(work_.data());
  return {memory, decoder_, limits_};
}

BlockObserver Runner::recorder(int tokens) const {
  if (!blocks_) return {};
  const size_t size = size_t{1} * tokens * decoder_.spec().hidden_size;
  blocks_->resize(4 * decoder_.spec().layers.size() * size);
  return [this, size, to = blocks_->data()](const bf16* x, const bf16* y) mutable {
    for (const bf16* from : {x, y}) {
      runtime_.copy(to, from, sizeof(bf16) * size, stream_.get());
      to += size;
    }
  };
}

void Runner::enqueue(const StepShape& shape) const {
  const Backend& backend = decoder_.backend();
  const Pinned results = pinned();
  const Work work = this->work();
  const Context context{stream_.get(), work.scratch};
  Carver memory(work.inputs);
  const StepInputs inputs(memory, shape);
  auto* history = reinterpret_cast<int*>(cache_.data() + decoder_.page_bytes() * limits_.pages);

  backend.run(FeedTokens{shape.tokens, inputs.token_ids, work.sampled, inputs.cache_slots, history},
              context.stream);
  const Pass pass{.batch = inputs.batch(shape),
                  .token_ids = inputs.token_ids,
                  .cache = reinterpret_cast<bf16*>(cache_.data()),
                  .cache_pages = limits_.pages,
                  .batch_invariant = batch_invariant_,
                  .hidden = work.hidden,
                  .experts = work.experts,
                  .observer = recorder(shape.tokens)};
  decoder_.forward(pass, context);
  for (int first = 0; first < shape.rows; first += head_rows(limits_)) {
    const int rows = min(shape.rows - first, head_rows(limits_));
    decoder_.head(pass, inputs.row_tokens + first, rows, work.logits, context);
    backend.run(SampleOp{.rows = rows,
                         .vocab = decoder_.spec().vocab_size,
                         .logits = work.logits,
                         .rules = inputs.rules + first,
                         .slices = work.slices,
                         .samples = results.samples,
                         .likeliest = results.likeliest,
                         .tokens = work.sampled + first,
                         .adjusted = shape.adjusts ? work.adjusted : nullptr,
                         .words = inputs.words,
                         .history = history},
                context);
  }
  const int top_k = decoder_.spec().moe.routing.top_k;
  backend.run(ReportExperts{shape.tokens, decoder_.experts_per_token() / top_k, top_k, work.experts,
                            results.experts, inputs.first_place},
              context.stream);
}

std::function<StepResults()> Runner::launch(std::span<const Chunk> chunks) {
  const Handle entered = runtime_.enter();
  const StepShape shape = StepShape::of(chunks, limits_);
  const Pinned host = pinned();
  const int half = 1 - half_;
  const int place = half * limits_.step_tokens;
  Carver memory(host.inputs[half]);
  const StepInputs inputs(memory, shape);
  const auto* end = static_cast<const std::byte*>(inputs.write(chunks, shape, place));
  runtime_.copy(work().inputs, host.inputs[half], end - host.inputs[half], stream_.get());

  if (shape.decodes() && !blocks_ && decoder_.ranks().capturable()) {
    std::function<void()>& graph = graphs_[shape];
    if (!graph) graph = runtime_.capture(stream_.get(), [this, shape] { enqueue(shape); });
    graph();
  } else {
    enqueue(shape);
  }
  half_ = half;

  const StepResults results{host.samples + place, host.likeliest + place * SampleOp::kMaxLikeliest,
                            inputs.cache_slots, host.experts + int64_t{place} * decoder_.experts_per_token()};
  return [this, results, wait = runtime_.mark(stream_.get())] {
    const Handle entered = runtime_.enter();
    wait();
    decoder_.ranks().require_peers();
    return results;
  };
}

void Runner::copy_logits(int rows, float* to) const {
  const Handle entered = runtime_.enter();
  runtime_.copy(to, work().logits, sizeof(float) * rows * decoder_.spec().vocab_size, stream_.get());
  runtime_.synchronize(stream_.get());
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
