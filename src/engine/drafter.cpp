#include "engine/drafter.h"

#include <algorithm>

namespace expertly {
namespace {

using Hidden = DraftModel::Hidden;

// The first `tokens` of a batch's verifying tokens, each of which attention takes as a sequence.
Batch leading(Batch batch, int tokens) {
  batch.tokens = batch.sequences = batch.decoding = tokens;
  batch.prompt_pages = 0;
  batch.prompt_pairs = 0;
  return batch;
}

// Each attention group's tokens in a round.
std::vector<int> tokens_in_round(std::span<const StepShape> groups, int round) {
  std::vector<int> tokens;
  for (const StepShape& shape : groups) tokens.push_back(round < shape.drafts ? shape.verifying : 0);
  return tokens;
}

}  // namespace

Drafter::Drafter(Carver& memory, const Decoder& decoder, const Limits& limits)
    : decoder_(decoder), model_(decoder.draft()), verified_tokens_(limits.verified_tokens()) {
  size_t record_width = 0;
  for (const CacheSpec& cache : decoder.caches()) record_width += cache.record_width;
  records_ = memory.take<bf16>(record_width * verified_tokens_);
  if (!model_) return;
  const size_t width = decoder.spec().hidden_size;
  const size_t streams = model_->traits().streams;
  taps_ =
      memory.take<bf16>(width * (streams > 1 ? streams : model_->traits().taps.size()) * limits.step_tokens);
  last_hidden_ = memory.take<bf16>(width * streams * limits.sequences);
  for (int** array : {&inputs_.ids, &inputs_.rows}) *array = memory.take<int>(limits.step_tokens);
  for (int** array : {&sources_, &positions_, &sampled_}) *array = memory.take<int>(verified_tokens_);
  for (int** array : {&cache_slots_, &page_starts_})
    *array = memory.take<int>((decoder.caches().size() - model_->traits().cache) * verified_tokens_);
  rules_ = memory.take<SampleRule>(verified_tokens_);
  samples_ = memory.take<Sample>(verified_tokens_);
}

void Drafter::lend_memory(Step& step) const {
  step.taps = taps_;
  bf16* next = records_;
  for (size_t i = 0; i < step.caches.size(); ++i) {
    step.caches[i].record = next;
    next += int64_t{decoder_.caches()[i].record_width} * verified_tokens_;
  }
}

void Drafter::emit_drafts(Program& program, const Context& context) const {
  const Step& step = context.step;
  if (step.verifying == 0) return;
  const StepInputs& inputs = context.inputs;
  const Drafts drafts{
      step.verifying, step.drafts, step.sequences, inputs.token_ids, context.state.cache_slots,
      context.history};
  if (!model_) return program.add(LookUpDrafts{drafts, inputs.page_starts, inputs.words});
  model_->traits().mask_token ? emit_block(program, context, drafts) : emit_rounds(program, context, drafts);
}

// A round is a step in which each sequence with drafts decodes one token.
void Drafter::emit_rounds(Program& program, const Context& context, const Drafts& drafts) const {
  const Step& step = context.step;
  Step round{.tokens = drafts.count,
             .token_ids = inputs_.ids,
             .caches = step.caches,
             .batch_invariant = step.batch_invariant,
             .taps = step.taps,
             .hidden = step.hidden};
  std::vector<BeginDraftRound> layouts;  // the head's caches may each have block tables of their own
  for (int64_t cache = model_->traits().cache; cache < std::ssize(step.caches); ++cache) {
    const Batch& whole = step.caches[cache].batch;
    const int64_t first = std::ssize(layouts) * verified_tokens_;
    layouts.push_back({drafts, 0, sampled_, whole.page_starts, whole.pages, context.inputs.rules, inputs_,
                       sources_, positions_, cache_slots_ + first, page_starts_ + first, rules_});
    Batch& batch = round.caches[cache].batch = leading(whole, drafts.count);
    batch.positions = positions_;
    batch.cache_slots = cache_slots_ + first;
    batch.page_starts = page_starts_ + first;
    batch.verifies = false;
  }
  for (int index = 0; index <= drafts.each; ++index) {
    for (BeginDraftRound& job : std::span(layouts).first(index < drafts.each ? layouts.size() : 1)) {
      job.round = index;
      program.add(job);
    }
    if (index == drafts.each) break;
    round.group_tokens = tokens_in_round(context.groups, index);
    model_->emit(program, round, index == 0 ? Hidden{last_hidden_, sources_} : Hidden{model_->states(step)},
                 inputs_.rows);
    emit_sampling(program, context, nullptr, drafts.count);
  }
}

void Drafter::serve(Program& program, const StepShape& own, std::span<const StepShape> groups) const {
  if (!model_ || groups.empty()) return;
  for (int round = own.drafts; round < std::ranges::max(groups, {}, &StepShape::drafts).drafts; ++round) {
    for (const Layer& layer : model_->layers()) {
      if (layer.moe()) layer.moe()->serve(program, tokens_in_round(groups, round));
    }
  }
}

// A block borrows the cache slots of the tokens that it drafts, until the catch-up fills them.
void Drafter::emit_block(Program& program, const Context& context, const Drafts& drafts) const {
  const Step& step = context.step;
  Step block{.tokens = drafts.count * (drafts.each + 1),
             .token_ids = inputs_.ids,
             .caches = step.caches,
             .batch_invariant = step.batch_invariant,
             .horizons = positions_,
             .hidden = step.hidden};
  for (CacheView& cache : block.caches) cache.batch = leading(cache.batch, block.tokens);
  DraftBlock job{
      drafts,   nullptr, context.inputs.rules, model_->traits().mask_token.value_or(0), inputs_, positions_,
      sources_, rules_};
  program.add(job);
  model_->emit(program, block, {}, nullptr);
  emit_sampling(program, context, sources_, drafts.count * drafts.each);
  job.sampled = sampled_;
  program.add(job);
}

void Drafter::emit_sampling(Program& program, const Context& context, const int* order, int rows) const {
  const auto head = [&](int first, int count, float* logits) {
    const bf16* hidden = context.step.hidden;
    const int64_t width = decoder_.spec().hidden_size;
    model_->emit_logits(program, order ? Hidden{hidden, order + first} : Hidden{hidden + first * width},
                        count, logits);
    context.drafted(count);
  };
  context.sampling.emit(program, rows, head, rules_, samples_, sampled_);
}

void Drafter::emit_catch_up(Program& program, const Context& context) const {
  std::vector<RecurrentOp> replays;
  std::vector<KeepInputsOp> keeps;
  for (const Instruction& instruction : program.instructions()) {
    if (const auto* op = std::get_if<RecurrentOp>(&instruction.op); op && op->verifying > 0)
      replays.push_back(op->replay());
    if (const auto* op = std::get_if<KeepInputsOp>(std::get_if<RowOp>(&instruction.op));
        op && op->verifying > 0)
      keeps.push_back(op->replay());
  }
  for (const RecurrentOp& replay : replays) program.add(replay);
  for (const KeepInputsOp& keep : keeps) program.add(keep);
  if (!model_) return;

  // Drafting wrote its entries from guesses of the model's states. Steps without drafts come here too, so
  // that the draft's cache has no gaps when drafting starts again.
  Step pass = context.step;
  pass.token_ids = inputs_.ids;
  pass.only_caches = true;
  pass.observer = {};
  model_->emit_fusion(program, pass);
  program.add(FollowStep{pass.sequence_count, pass.sequences, context.state.cursors, context.step.token_ids,
                         inputs_, model_->traits().streams * decoder_.spec().hidden_size,
                         model_->states(pass), last_hidden_});
  model_->emit(program, pass, {model_->states(pass)}, inputs_.rows);
}

void Drafter::measure(Program& program, Step step, int rows) const {
  if (!model_) return;
  model_->emit_fusion(program, step);
  model_->emit_logits(program, {step.hidden, inputs_.rows}, rows, nullptr);
  for (const bool only_caches : {true, false}) {
    step.only_caches = only_caches;
    step.tokens = only_caches ? step.tokens : verified_tokens_;
    for (CacheView& cache : step.caches) cache.batch = leading(cache.batch, step.tokens);
    model_->emit(program, step, {model_->states(step)}, inputs_.rows);
  }
}

}  // namespace expertly
