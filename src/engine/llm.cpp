#include "expertly/llm.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "config/loaded_config.h"
#include "core/check.h"
#include "engine/capacity.h"
#include "engine/describe.h"
#include "engine/draft_options.h"
#include "engine/draft_probe.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "moe/backends.h"
#include "weights/store.h"

namespace expertly {
namespace {

void require_host_memory(const char* what, size_t tokens, size_t bytes) {
  EX_CHECK(bytes <= Runtime::of({}).memory().free,
           "the {} of {} tokens take {}, which is more than the host has free", what, tokens,
           human_bytes(bytes));
}

}  // namespace

struct LLM::State {
  Device device;
  Ranks ranks;
  std::atomic<uint64_t> next_seed = 0;  // with several ranks, which must all draw alike
  std::optional<LoadedConfig> config;
  ModelInfo info;
  Limits limits{};
  std::unique_ptr<Decoder> decoder;
  std::shared_ptr<WeightStore> store;
  std::unique_ptr<Runner> runner;
  std::unique_ptr<Pipeline> pipeline;

  void require_running() const {
    store->require_ready();
    EX_CHECK(runner->awake(), "the engine is asleep: call wake() first");
  }

  // The prefix cache is emptied as a refit opens, so nothing may fill it until the refit is over.
  void require_generating() const {
    require_running();
    EX_CHECK(!store->refitting(), "cannot generate while a refit is open");
  }

  std::vector<Incoming> read_refit(const std::filesystem::path& folder) const {
    std::vector<Incoming> tensors;
    ranks.all_or_none([&] {
      config->require_same_maths(folder);
      tensors = read_checkpoint(folder);
    });
    return tensors;
  }
};

LLM::LLM(const std::filesystem::path& folder, const LlmOptions& options) : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.device = choose_device(options.device, options.backend);
  const Backend& backend = choose_backend(options.backend, state.device);
  const Handle entered = Runtime::of(state.device).enter();
  const Ranks& ranks = state.ranks =
      Ranks(options.collective, state.device, backend, options.attention_ranks);
  EX_CHECK(ranks.all_min(ranks.size()) == -ranks.all_min(-ranks.size()),
           "attention_ranks is {}, and another rank has another", ranks.size());

  ModelSpec spec;
  std::vector<Incoming> tensors;
  DraftSpec draft;
  Drafting drafting;
  const auto build = [&](Layout& layout) {
    const bool measuring = !state.decoder;
    state.decoder = std::make_unique<Decoder>(layout, spec, draft);
    if (!measuring) return;
    state.info = describe(layout, *state.decoder, tensors);
    const size_t bytes = state.info.weight_bytes + (state.device.is_gpu() ? 0 : state.info.host_bytes);
    state.limits = plan_capacity(*state.decoder, bytes, state.device, options);
    drafting = plan_drafting(*state.decoder, layout.table(), state.device, options);
  };
  ranks.all_or_none([&] {
    spec = spec_to_load(folder, options);
    for (const int token : options.end_tokens) {
      if (spec.end_tokens.empty()) break;  // the configs say that the model's text has no end
      if (token >= 0 && token < spec.vocab_size && std::ranges::count(spec.end_tokens, token) == 0)
        spec.end_tokens.push_back(token);
    }
    if (!options.random_weights) tensors = read_weights(folder, spec);
    draft = draft_to_load(spec, tensors, options);
    state.config.emplace(folder);
  });
  if (std::ranges::any_of(spec.layers, &LayerSpec::has_experts)) {
    const int own_tokens =
        ranks.groups() > 1 && backend.reaches_peers()
            ? ceil_div(choose_step_tokens(state.device, ranks.groups(), options), ranks.size())
            : 0;
    MoeBlock::connect(ranks, backend, spec.moe, own_tokens);
  }
  ranks.all_or_none([&] {
    const FormatChooser formats(spec.quantization, options.quantize, tensors, options.quantize_head);
    state.store = std::make_shared<WeightStore>(state.device, backend, formats, build, ranks);
  });
  // Every rank runs the scheduler, and they must decide alike.
  for (int* limit : {&state.limits.step_tokens, &state.limits.pages, &state.limits.context,
                     &state.limits.sequences, &state.limits.state_pages, &state.limits.records})
    *limit = static_cast<int>(ranks.all_min(*limit));
  if (state.limits.drafts > 0) agree_on(drafting.costs, ranks);
  state.next_seed = ranks.all_min(static_cast<int64_t>(random_seed()));

  if (options.random_weights) {
    state.store->fill_randomly();
  } else {
    state.store->replace(tensors, false, options.progress);
  }
  ranks.all_or_none([&] {
    state.runner =
        std::make_unique<Runner>(state.device, *state.decoder, state.limits, options.batch_invariant);
  });
  state.pipeline = std::make_unique<Pipeline>(
      *state.runner, CacheLayout(state.decoder->caches()), state.limits,
      ExpertLog(state.info.moe_layers, spec.moe.num_experts, spec.moe.routing.top_k), drafting, ranks);
}

LLM::LLM(LLM&&) noexcept = default;
LLM& LLM::operator=(LLM&&) noexcept = default;
LLM::~LLM() = default;

const ModelInfo& LLM::info() const { return state_->info; }
Device LLM::device() const { return state_->device; }
int LLM::max_context() const { return state_->limits.context; }
size_t LLM::cache_bytes() const { return state_->runner->cache_bytes(); }
size_t LLM::scratch_bytes() const { return state_->runner->scratch_bytes(); }
int64_t LLM::weight_version() const { return state_->store->version(); }
std::map<std::string, uint64_t> LLM::checksums() const { return state_->store->checksums(); }

std::vector<Generated> LLM::step() { return state_->pipeline->step(weight_version()); }
std::vector<Generated> LLM::pause(Pause mode) { return state_->pipeline->pause(mode, weight_version()); }
void LLM::cancel(int64_t request) { state_->pipeline->cancel(request); }
bool LLM::busy() const { return state_->pipeline->busy(); }
bool LLM::stalled() const { return state_->pipeline->stalled(); }
void LLM::check_resume() const { state_->require_generating(); }
bool LLM::paused() const { return state_->pipeline->paused(); }
void LLM::flush_cache() { state_->pipeline->flush_cache(); }
EngineStats LLM::stats() const { return state_->pipeline->stats(); }
std::vector<int64_t> LLM::expert_load(bool reset) { return state_->pipeline->expert_load(reset); }

int64_t LLM::submit(std::vector<int> prompt, const SamplingParams& params) {
  Sequence sequence = make_sequence(std::move(prompt), params, info(), max_context());
  if (!params.seed && state_->ranks.all().size() > 1) sequence.params.seed = mix_bits(state_->next_seed++);
  if (!paused()) state_->require_generating();
  return state_->pipeline->submit(std::move(sequence));
}

void LLM::allow_tokens(int64_t request, std::span<const int32_t> mask) {
  std::vector<int32_t> words(mask.begin(), mask.end());
  words.resize(ceil_div(info().vocab_size, 32));
  state_->pipeline->allow_tokens(request, std::move(words));
}

void LLM::defer_masks(int64_t request, int tokens) { state_->pipeline->defer_masks(request, tokens); }

void LLM::resume() {
  check_resume();
  state_->pipeline->resume();
}

std::vector<std::vector<Generated>> LLM::generate(const std::vector<std::vector<int>>& prompts,
                                                  const SamplingParams& params) {
  EX_CHECK(!busy(), "cannot generate a batch while requests are unfinished: finish or cancel them first");
  EX_CHECK(!paused(), "cannot generate a batch while the engine is paused: call resume() first");
  EX_CHECK(!params.masked, "a masked request needs submit(), allow_tokens() and step()");
  std::vector<int64_t> ids;  // consecutive
  std::vector<std::vector<Generated>> outputs(prompts.size());
  try {
    for (const std::vector<int>& prompt : prompts) ids.push_back(submit(prompt, params));
    while (busy()) {
      for (Generated& event : step()) outputs.at(event.request - ids.front()).push_back(std::move(event));
    }
  } catch (...) {
    for (const int64_t id : ids) cancel(id);
    throw;
  }
  return outputs;
}

std::vector<float> LLM::logits(const std::vector<int>& tokens) {
  State& state = *state_;
  check_prompt(tokens, info().vocab_size, max_context());
  state.require_running();
  const size_t vocab = info().vocab_size;
  require_host_memory("logits", tokens.size(), sizeof(float) * tokens.size() * vocab);
  std::vector<float> logits(tokens.size() * vocab);
  const int rows[] = {Runner::head_rows(state.limits)};
  state.pipeline->read_alone("compute logits", tokens, rows, [&](const Chunk& chunk, const StepResults&) {
    state.runner->copy_logits(chunk.rows, &logits[chunk.begin * vocab]);
  });
  return logits;
}

Trace LLM::trace(const std::vector<int>& tokens, std::vector<int> step_tokens) {
  State& state = *state_;
  check_prompt(tokens, info().vocab_size, max_context());
  const int most = state.limits.step_tokens;
  if (step_tokens.empty()) step_tokens = {most};
  for (const int size : step_tokens)
    EX_CHECK(size >= 1 && size <= most, "step_tokens has {}, and this engine's steps take 1 to {}", size,
             most);
  state.require_running();

  Trace trace;
  const std::array arrays{&trace.attention_input, &trace.attention_output, &trace.mlp_input,
                          &trace.mlp_output};
  const size_t hidden = info().hidden_size;
  const size_t elements = info().layers * tokens.size() * hidden;
  require_host_memory("activations", tokens.size(),
                      (sizeof(float) + sizeof(bf16)) * arrays.size() * elements);
  for (std::vector<float>* array : arrays) array->resize(elements);

  std::vector<bf16> blocks;
  state.runner->record_blocks(&blocks);
  const Handle recording(nullptr, [&](void*) { state.runner->record_blocks(nullptr); });
  state.pipeline->read_alone(
      "trace", tokens, step_tokens, [&](const Chunk& chunk, const StepResults& results) {
        const size_t size = chunk.tokens * hidden;
        const bf16* from = blocks.data();
        for (int layer = 0; layer < info().layers; ++layer) {
          for (std::vector<float>* array : arrays) {
            std::transform(from, from + size, array->data() + (layer * tokens.size() + chunk.begin) * hidden,
                           [](bf16 value) { return static_cast<float>(value); });
            from += size;
          }
        }
        trace.experts.insert(trace.experts.end(), results.experts,
                             results.experts + int64_t{chunk.tokens} * state.decoder->experts_per_token());
      });
  return trace;
}

void DraftProbe::simulate_acceptance(LLM& llm, float chance) {
  EX_CHECK(llm.state_->limits.drafts > 0, "a simulated acceptance needs a draft");
  EX_CHECK(chance >= 0 && chance <= 1, "the simulated acceptance is {}, and must be 0 to 1", chance);
  llm.state_->pipeline->quiesce("simulate acceptance", true);
  llm.state_->runner->simulate_acceptance(chance);
}

void DraftProbe::set_draft_tokens(LLM& llm, std::optional<int> count) {
  const int most = llm.state_->limits.drafts;
  EX_CHECK(!count || (*count >= 0 && *count <= most), "draft_tokens is {}, and must be 0 to {}", *count,
           most);
  llm.state_->pipeline->quiesce("set the number of drafts", true);
  llm.state_->pipeline->set_draft_tokens(count);
  llm.state_->runner->bypass_drafter(count == 0);
}

std::map<int, std::vector<float>> DraftProbe::head_logits(LLM& llm, const std::vector<int>& prompt,
                                                          const SamplingParams& params) {
  LLM::State& state = *llm.state_;
  EX_CHECK(state.decoder->draft() && !llm.busy() && !llm.paused(),
           "a draft's logits need a draft with weights, and an idle engine");
  std::deque<std::vector<float>> rounds;
  state.runner->record_drafts(&rounds);
  const Handle recording(nullptr, [&](void*) { state.runner->record_drafts(nullptr); });
  std::map<int, std::vector<float>> logits;
  llm.submit(prompt, params);
  for (auto length = static_cast<int>(prompt.size()); llm.busy();) {
    const int64_t drafted = llm.stats().drafted_tokens;
    const auto tokens = static_cast<int>(llm.step().size());
    for (int64_t round = drafted; round < llm.stats().drafted_tokens; ++round, rounds.pop_front())
      std::ranges::copy(rounds.front(), std::back_inserter(logits[length]));
    length += tokens;
  }
  state.pipeline->quiesce("read a draft's logits", true);  // a step that nobody wants may still write some
  return logits;
}

Refit LLM::refit(bool partial) {
  state_->pipeline->quiesce("refit", true);
  return {state_->store, partial};
}

void LLM::refit_from(const std::filesystem::path& folder, bool partial, const Progress& progress) {
  const std::vector<Incoming> tensors = state_->read_refit(folder);
  state_->pipeline->quiesce("refit", true);
  state_->store->replace(tensors, partial, progress);
}

void LLM::check_refit(const std::filesystem::path& folder) const {
  state_->store->check(state_->read_refit(folder), true);
}

void LLM::check_bucket(std::span<const NamedTensor> bucket) const {
  state_->store->check(as_incoming(bucket), false);
}

void LLM::sleep(bool drop_weights) {
  state_->pipeline->quiesce("sleep", false);
  if (drop_weights) state_->store->sleep();
  state_->runner->sleep();
}

void LLM::park() {
  state_->pipeline->quiesce("sleep", false);
  state_->store->park();
  state_->runner->sleep();
}

void LLM::wake(bool with_cache) {
  try {
    state_->ranks.all_or_none([&] {
      state_->store->wake([&] {
        if (with_cache) state_->runner->wake();
      });
    });
  } catch (...) {
    state_->runner->sleep();  // on every rank, so that none runs alone
    throw;
  }
}

}  // namespace expertly
