// What benchmarks and tests need of an engine's drafts, and no user should.
#pragma once

#include "expertly/llm.h"

namespace expertly {

struct DraftProbe {
  // Random weights accept nothing. From now on every kernel still runs, but each draft is kept with this
  // chance, right or wrong, so the tokens mean nothing.
  static void simulate_acceptance(LLM& llm, float chance);

  // Overrides draft_tokens, up to what the engine was made for, so that one load serves a whole sweep. With
  // 0, the draft's cache is not kept up either, which makes a step that of an engine with no draft.
  static void set_draft_tokens(LLM& llm, std::optional<int> count);

  // Generates, and returns the head's logits in each step, [drafts, vocab_size], by the number of tokens
  // that the sequence had. A wrong head only lowers acceptance, so nothing else shows one.
  static std::map<int, std::vector<float>> head_logits(LLM& llm, const std::vector<int>& prompt,
                                                       const SamplingParams& params);
};

}  // namespace expertly
