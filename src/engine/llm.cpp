#include "expertly/llm.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "checkpoint/store.h"
#include "core/check.h"
#include "engine/describe.h"
#include "engine/runner.h"
#include "moe/backends.h"

namespace expertly {
namespace {

constexpr int kMaxSequences = 256;
constexpr int kGpuStepTokens = 8192;
constexpr int kCpuStepTokens = 512;
constexpr int kMaxTopLogprobs = 20;

struct Capacity {
  Limits limits;
  int context;
};

// The cache takes what is left of the budget, unless even the most sequences could not fill that.
Capacity plan_capacity(const Decoder& decoder, size_t weight_bytes, Device device,
                       const LlmOptions& options) {
  EX_CHECK(options.memory_fraction > 0 && options.memory_fraction <= 1,
           "memory_fraction is {}, and must be above 0 and at most 1", options.memory_fraction);
  const int positions = decoder.spec().max_positions;
  const int context = options.max_context.value_or(positions);
  EX_CHECK(context >= 1 && context <= positions, "max_context is {}, and for this model must be 1 to {}",
           context, positions);

  constexpr int kMaxPages = 1 << 24;
  Limits limits{device.is_gpu() ? kGpuStepTokens : kCpuStepTokens, kMaxSequences,
                std::min(kMaxSequences * ceil_div(context, kPageTokens) + 1, kMaxPages)};
  const size_t free = Runtime::of(device).memory().free;
  const auto budget = static_cast<size_t>(options.memory_fraction * static_cast<double>(free));
  const size_t fixed = weight_bytes + Runner::work_bytes(decoder, limits);
  const size_t least_cache =
      (ceil_div(options.max_context.value_or(1), kPageTokens) + 1) * decoder.page_bytes();
  EX_CHECK(fixed + least_cache <= budget,
           "not enough memory on {}: the model needs {} (weights {}, scratch {}, KV cache {}{}), and "
           "memory_fraction {} of the free {} is {}",
           device.name(), human_bytes(fixed + least_cache), human_bytes(weight_bytes),
           human_bytes(fixed - weight_bytes), human_bytes(least_cache),
           options.max_context ? fmt::format(" for max_context {}", context) : "", options.memory_fraction,
           human_bytes(free), human_bytes(budget));
  limits.pages = static_cast<int>(std::min<size_t>(limits.pages, (budget - fixed) / decoder.page_bytes()));
  return {limits, std::min(context, (limits.pages - 1) * kPageTokens)};
}

std::vector<std::pair<int, float>> likeliest(const std::vector<float>& logits, const Sample& sample,
                                             int count) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  const auto end = order.begin() + std::min<int64_t>(count, std::ssize(order));
  std::partial_sort(order.begin(), end, order.end(),
                    [&](int a, int b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
  std::vector<std::pair<int, float>> top;
  for (const int token : std::span(order.begin(), end))
    top.emplace_back(token, logits[token] - logits[sample.token] + sample.logprob);
  return top;
}

}  // namespace

void SamplingParams::validate() const {
  EX_CHECK(max_tokens >= 1, "max_tokens is {}, and must be at least 1", max_tokens);
  EX_CHECK(temperature >= 0 && is_finite(temperature), "temperature is {}, and must be 0 or more",
           temperature);
  EX_CHECK(top_p > 0 && top_p <= 1, "top_p is {}, and must be above 0 and at most 1", top_p);
  EX_CHECK(top_k >= -1, "top_k is {}, and must be positive, or 0 for no limit", top_k);
  EX_CHECK(top_logprobs >= 0 && top_logprobs <= kMaxTopLogprobs, "logprobs is {}, and must be 0 to {}",
           top_logprobs, kMaxTopLogprobs);
}

struct LLM::State {
  Device device;
  ModelInfo info;
  int context = 0;
  std::unique_ptr<Decoder> decoder;
  std::shared_ptr<WeightStore> store;
  std::unique_ptr<Runner> runner;
  std::unique_ptr<Scheduler> scheduler;
  std::mt19937_64 seeds{std::random_device()()};
  int64_t next_id = 0;

  void require_running() const {
    store->require_ready();
    EX_CHECK(runner->awake(), "the engine is asleep: call wake() first");
  }

  void require_idle(const char* action) const {
    EX_CHECK(!scheduler->busy(), "cannot {} while requests are unfinished: finish or cancel them first",
             action);
  }

  void check_tokens(const std::vector<int>& tokens) const {
    EX_CHECK(!tokens.empty(), "the prompt is empty: it needs at least one token");
    for (const int token : tokens) {
      EX_CHECK(token >= 0 && token < info.vocab_size,
               "token id {} is out of range: the vocabulary has {} tokens", token, info.vocab_size);
    }
    EX_CHECK(std::ssize(tokens) <= context, "the prompt has {} tokens, and the context holds {}",
             tokens.size(), context);
  }

  Generated accept(Sequence& sequence, const Sample& sample, int row) const {
    const SamplingParams& params = sequence.params;
    sequence.tokens.push_back(sample.token);
    const bool stops = std::ranges::count(params.stop_token_ids, sample.token) > 0 ||
                       (!params.ignore_eos && std::ranges::count(info.end_tokens, sample.token) > 0);
    const bool full = std::ssize(sequence.tokens) >= sequence.max_length;
    Generated generated{sequence.id,
                        sample.token,
                        sample.logprob,
                        stops  ? Finish::stop
                        : full ? Finish::length
                               : Finish::running,
                        {},
                        std::exchange(sequence.experts, {})};
    if (params.top_logprobs > 0) {
      std::vector<float> logits(info.vocab_size);
      runner->copy_logits(row, 1, logits.data());
      generated.top_logprobs = likeliest(logits, sample, params.top_logprobs);
    }
    return generated;
  }
};

LLM::LLM(const std::filesystem::path& folder, const LlmOptions& options) : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.device = Device::parse(options.device);
  const Backend& backend = choose_backend("auto", state.device);
  const ModelSpec spec = read_model_spec(folder, Scope::whole_model);
  const std::vector<Incoming> tensors =
      options.random_weights ? std::vector<Incoming>() : read_checkpoint(folder);
  const FormatChooser formats(spec.quantization, options.quantize, tensors);
  state.info = describe(spec, formats, tensors);

  const Handle entered = Runtime::of(state.device).enter();
  Layout measured(formats, backend);
  const Capacity capacity =
      plan_capacity(Decoder(measured, spec), state.info.weight_bytes, state.device, options);
  state.context = capacity.context;
  state.store = std::make_shared<WeightStore>(state.device, backend, formats, [&](Layout& layout) {
    state.decoder = std::make_unique<Decoder>(layout, spec);
  });
  if (options.random_weights) {
    state.store->fill_randomly();
  } else {
    state.store->replace(tensors, false, options.progress);
  }
  state.runner =
      std::make_unique<Runner>(state.device, *state.decoder, capacity.limits, options.batch_invariant);
  state.scheduler = std::make_unique<Scheduler>(capacity.limits);
}

LLM::LLM(LLM&&) noexcept = default;
LLM& LLM::operator=(LLM&&) noexcept = default;
LLM::~LLM() = default;

const ModelInfo& LLM::info() const { return state_->info; }
Device LLM::device() const { return state_->device; }
int LLM::max_context() const { return state_->context; }
size_t LLM::cache_bytes() const { return state_->runner->cache_bytes(); }
bool LLM::busy() const { return state_->scheduler->busy(); }
void LLM::cancel(int64_t request) { state_->scheduler->remove(request); }
int64_t LLM::weight_version() const { return state_->store->version(); }
std::map<std::string, uint64_t> LLM::checksums() const { return state_->store->checksums(); }

int64_t LLM::submit(std::vector<int> prompt, const SamplingParams& params) {
  State& state = *state_;
  params.validate();
  state.check_tokens(prompt);
  EX_CHECK(std::ssize(prompt) < state.context,
           "the prompt has {} tokens, which fills the context of {} and leaves no room to generate",
           prompt.size(), state.context);
  state.require_running();
  EX_CHECK(!state.store->refitting(), "cannot generate while a refit is open");
  const auto max_length =
      static_cast<int>(std::min<int64_t>(std::ssize(prompt) + params.max_tokens, state.context));
  Sequence sequence{state.next_id, std::move(prompt), max_length, params};
  if (!params.seed) sequence.params.seed = state.seeds();
  state.scheduler->add(std::move(sequence));
  return state.next_id++;
}

std::vector<Generated> LLM::step() {
  State& state = *state_;
  const std::vector<Chunk> chunks = state.scheduler->next_step();
  if (chunks.empty()) return {};
  const std::span<const Sample> samples = state.runner->step(chunks);
  // Before any sequence advances, so that the others lose nothing.
  for (size_t row = 0; row < chunks.size(); ++row) {
    if (!chunks[row].reaches_end() || is_finite(samples[row].logprob)) continue;
    const size_t length = chunks[row].sequence->tokens.size();
    cancel(chunks[row].sequence->id);
    fail("the model's logits are not finite after {} tokens", length);
  }

  std::vector<Generated> events;
  for (int row = 0, first_token = 0; row < std::ssize(chunks); first_token += chunks[row++].tokens) {
    Sequence& sequence = *chunks[row].sequence;
    if (sequence.params.return_experts) {
      std::ranges::copy(state.runner->copy_experts(first_token, chunks[row].tokens),
                        std::back_inserter(sequence.experts));
    }
    const bool sampled = chunks[row].reaches_end();
    sequence.cached += chunks[row].tokens;
    if (!sampled) continue;
    events.push_back(state.accept(sequence, samples[row], row));
    if (events.back().finish != Finish::running) cancel(sequence.id);
  }
  return events;
}

std::vector<std::vector<Generated>> LLM::generate(const std::vector<std::vector<int>>& prompts,
                                                  const SamplingParams& params) {
  state_->require_idle("generate a batch");
  const int64_t first = state_->next_id;
  std::vector<std::vector<Generated>> outputs(prompts.size());
  try {
    for (const std::vector<int>& prompt : prompts) submit(prompt, params);
    while (busy()) {
      for (Generated& generated : step()) outputs[generated.request - first].push_back(std::move(generated));
    }
  } catch (...) {
    for (int64_t id = first; id < state_->next_id; ++id) cancel(id);
    throw;
  }
  return outputs;
}

std::vector<float> LLM::logits(const std::vector<int>& tokens) {
  State& state = *state_;
  state.check_tokens(tokens);
  state.require_running();
  state.require_idle("compute logits");
  const int length = static_cast<int>(tokens.size());
  // With no requests, every page is free.
  Sequence sequence;
  sequence.tokens = tokens;
  sequence.pages.resize(ceil_div(length, kPageTokens));
  std::iota(sequence.pages.begin(), sequence.pages.end(), 1);

  const size_t vocab = state.info.vocab_size;
  const size_t bytes = sizeof(float) * length * vocab;
  EX_CHECK(bytes <= Runtime::of({}).memory().free,
           "the logits of {} tokens take {}, which is more than the host has free", length,
           human_bytes(bytes));
  std::vector<float> logits(length * vocab);
  for (; sequence.cached < length; sequence.cached += kMaxSequences) {
    const Chunk chunk{&sequence, std::min(kMaxSequences, length - sequence.cached)};
    state.runner->score(chunk);
    state.runner->copy_logits(0, chunk.tokens, &logits[sequence.cached * vocab]);
  }
  return logits;
}

Refit LLM::refit(bool partial) {
  state_->require_idle("refit");
  return {state_->store, partial};
}

void LLM::refit_from(const std::filesystem::path& folder, bool partial, const Progress& progress) {
  state_->require_idle("refit");
  state_->store->replace(read_checkpoint(folder), partial, progress);
}

void LLM::sleep(bool drop_weights) {
  state_->require_idle("sleep");
  if (drop_weights) state_->store->sleep();
  state_->runner->sleep();
}

void LLM::wake(bool with_cache) {
  state_->store->wake();
  if (with_cache) state_->runner->wake();
}

}  // namespace expertly
