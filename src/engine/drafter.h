// The operations that drafts add to a step, before the model's and after them.
#pragma once

#include "engine/sampler.h"
#include "engine/step_inputs.h"
#include "model/decoder.h"

namespace expertly {

// It drafts with the decoder's DraftModel if there is one, and else by lookup. Like StepState it is only a
// view of the device's memory, and an engine without drafts gives it none.
class Drafter {
 public:
  // What the Runner has laid out for a step.
  struct Context {
    const StepInputs& inputs;
    const StepState& state;
    const Step& step;
    const Sampling& sampling;
    int* history;
    std::function<void(int rows)> drafted;  // is told when the sampler has a draft's logits
    std::span<const StepShape> groups{};    // the attention groups' shapes, unless they are of one size
  };

  Drafter(Carver& memory, const Decoder& decoder, const Limits& limits);

  // Gives the step room for its taps, and its states for their records.
  void lend_memory(Step& step) const;

  // After BeginStep.
  void emit_drafts(Program& program, const Context& context) const;

  // After emit_drafts: serves the draft's experts to the attention groups that have more rounds than `own`.
  void serve(Program& program, const StepShape& own, std::span<const StepShape> groups) const;

  // After AcceptTokens: brings the states and the draft's caches up to the tokens that were kept.
  void emit_catch_up(Program& program, const Context& context) const;

  // Lists the draft's operations for the largest step, to measure them.
  void measure(Program& program, Step step, int rows) const;

 private:
  void emit_rounds(Program& program, const Context& context, const Drafts& drafts) const;
  void emit_block(Program& program, const Context& context, const Drafts& drafts) const;
  // From the step's hidden states: the rows that `order` names, or else the first.
  void emit_sampling(Program& program, const Context& context, const int* order, int rows) const;

  const Decoder& decoder_;
  const DraftModel* model_;
  int verified_tokens_;
  bf16* records_ = nullptr;

  // The rest is only for a DraftModel.
  bf16* taps_ = nullptr;
  bf16* last_hidden_ = nullptr;  // [cursors, the draft's streams, hidden_size]
  HeadInputs inputs_{};

  // By the tokens of a round or a block.
  int* sources_ = nullptr;  // the rows of hidden states that a round starts from, or a block's drafts have
  int* positions_ = nullptr;
  int *cache_slots_ = nullptr, *page_starts_ = nullptr;  // for each of the draft's caches in turn
  int* sampled_ = nullptr;
  SampleRule* rules_ = nullptr;
  Sample* samples_ = nullptr;
};

}  // namespace expertly
