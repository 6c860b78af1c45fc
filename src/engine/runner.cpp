#include "engine/runner.h"

#include <algorithm>
#include <bit>

namespace expertly {
namespace {

// Decoding pads to one of a few sizes, so that a few graphs serve all.
int graph_size(int sequences) {
  return round_up(sequences, greater(static_cast<int>(std::bit_floor(unsigned(sequences))) / 8, 1));
}

}  // namespace

// What the host sends for a step. The layout depends only on the counts, so a graph's addresses hold.
struct Runner::Inputs {
  int *token_ids, *positions, *cache_slots, *token_starts, *page_starts, *output_tokens;
  SampleRule* rules;
  int* pages;

  Inputs(Carver& memory, int tokens, int sequences, int outputs, int most_pages)
      : token_ids(memory.take<int>(tokens)),
        positions(memory.take<int>(tokens)),
        cache_slots(memory.take<int>(tokens)),
        token_starts(memory.take<int>(sequences + 1)),
        page_starts(memory.take<int>(sequences)),
        output_tokens(memory.take<int>(outputs)),
        rules(memory.take<SampleRule>(sequences)),
        pages(memory.take<int>(most_pages)) {}

  static size_t most_bytes(const Limits& limits) {
    return carved_size<Inputs>(limits.step_tokens, limits.sequences, limits.sequences,
                               limits.pages + limits.sequences);
  }
};

struct Runner::Work {
  float* logits;
  int* experts;
  std::byte* inputs;
  std::byte* scratch;

  Work(Carver& memory, const Decoder& decoder, const Limits& limits)
      : logits(memory.take<float>(static_cast<size_t>(limits.sequences) * decoder.spec().vocab_size)),
        experts(memory.take<int>(static_cast<size_t>(limits.step_tokens) * decoder.experts_per_token())),
        inputs(memory.take<std::byte>(Inputs::most_bytes(limits))),
        scratch(memory.rest()) {}
};

size_t Runner::work_bytes(const Decoder& decoder, const Limits& limits) {
  return carved_size<Work>(decoder, limits) + decoder.scratch_bytes(limits.step_tokens, limits.sequences);
}

Runner::Runner(Device device, const Decoder& decoder, const Limits& limits, bool batch_invariant)
    : runtime_(Runtime::of(device)),
      decoder_(decoder),
      limits_(limits),
      batch_invariant_(batch_invariant),
      pads_(device.is_gpu()),
      stream_(runtime_.create_stream()),
      host_inputs_(runtime_.allocate_host(Inputs::most_bytes(limits))),
      samples_(runtime_.allocate_host(sizeof(Sample) * limits.sequences)),
      cache_(device, decoder.page_bytes() * limits.pages),
      work_(device, work_bytes(decoder, limits)) {}

Runner::Work Runner::work() const {
  Carver memory(work_.data());
  return {memory, decoder_, limits_};
}

Pass Runner::upload(std::span<const Chunk> chunks, int padding, bool every_token) {
  Sequence blank;
  blank.tokens = blank.pages = std::vector{0};
  const int sequences = static_cast<int>(chunks.size()) + padding;
  int tokens = padding;
  for (const Chunk& chunk : chunks) tokens += chunk.tokens;
  const int outputs = every_token ? tokens : sequences;

  Carver host_memory(host_inputs_.get());
  const Inputs host(host_memory, tokens, sequences, outputs, 0);
  int token = 0;
  int page = 0;
  for (int s = 0; s < sequences; ++s) {
    const Chunk chunk = s < std::ssize(chunks) ? chunks[s] : Chunk{&blank, 1};
    const Sequence& sequence = *chunk.sequence;
    const int end = sequence.cached + chunk.tokens;
    host.token_starts[s] = token;
    host.page_starts[s] = page;
    for (int position = sequence.cached; position < end; ++position, ++token) {
      host.token_ids[token] = sequence.tokens[position];
      host.positions[token] = position;
      host.cache_slots[token] = sequence.pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
      host.output_tokens[every_token ? token : s] = token;
    }
    for (int i = 0; i < ceil_div(end, kPageTokens); ++i) host.pages[page++] = sequence.pages[i];
    const SamplingParams& params = sequence.params;
    host.rules[s] = {params.temperature, params.top_p, params.top_k, end, params.seed.value_or(0)};
  }
  host.token_starts[sequences] = last_tokens_ = tokens;

  const Work buffers = work();
  runtime_.copy(buffers.inputs, host_inputs_.get(), host_memory.used() + page * sizeof(int), stream_.get());
  Carver device_memory(buffers.inputs);
  const Inputs device(device_memory, tokens, sequences, outputs, 0);
  rules_ = device.rules;
  return {{tokens, sequences, device.positions, device.cache_slots, device.token_starts, device.page_starts,
           device.pages},
          device.token_ids,
          reinterpret_cast<bf16*>(cache_.data()),
          limits_.pages,
          batch_invariant_,
          outputs,
          device.output_tokens,
          buffers.logits,
          buffers.experts};
}

std::span<const Sample> Runner::step(std::span<const Chunk> chunks) {
  const Handle entered = runtime_.enter();
  const int sequences = static_cast<int>(chunks.size());
  const bool decoding = std::ranges::all_of(chunks, [](const Chunk& chunk) { return chunk.tokens == 1; });
  const Pass pass = upload(chunks, decoding && pads_ ? graph_size(sequences) - sequences : 0, false);
  // The device writes the samples straight into host memory.
  const SampleOp sampling{pass.outputs, decoder_.spec().vocab_size, pass.logits, rules_,
                          static_cast<Sample*>(samples_.get())};
  const auto launch = [this, pass, sampling, context = Context{stream_.get(), work().scratch}] {
    decoder_.forward(pass, context);
    decoder_.backend().run(sampling, context);
  };
  if (decoding) {
    std::function<void()>& graph = graphs_[pass.batch.sequences];
    if (!graph) graph = runtime_.capture(stream_.get(), launch);
    graph();
  } else {
    launch();
  }
  runtime_.synchronize(stream_.get());
  return {sampling.samples, chunks.size()};
}

void Runner::score(const Chunk& chunk) {
  const Handle entered = runtime_.enter();
  decoder_.forward(upload({&chunk, 1}, 0, true), {stream_.get(), work().scratch});
  runtime_.synchronize(stream_.get());
}

void Runner::copy_logits(int first_row, int rows, float* to) const {
  const Handle entered = runtime_.enter();
  const size_t vocab = decoder_.spec().vocab_size;
  runtime_.copy(to, work().logits + first_row * vocab, sizeof(float) * rows * vocab, stream_.get());
  runtime_.synchronize(stream_.get());
}

std::vector<int> Runner::copy_experts(int first_token, int tokens) const {
  const Handle entered = runtime_.enter();
  const size_t top_k = decoder_.spec().moe.routing.top_k;
  const size_t layers = decoder_.experts_per_token() / top_k;
  std::vector<int> by_layer(layers * last_tokens_ * top_k);
  runtime_.copy(by_layer.data(), work().experts, by_layer.size() * sizeof(int), stream_.get());
  runtime_.synchronize(stream_.get());
  std::vector<int> by_token;
  for (size_t i = 0; i < tokens * layers; ++i) {
    const int* ids = &by_layer[(i % layers * last_tokens_ + first_token + i / layers) * top_k];
    by_token.insert(by_token.end(), ids, ids + top_k);
  }
  return by_token;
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
