#include "engine/sample_rules.h"

#include <bit>
#include <utility>

namespace expertly {
namespace {

// A chunk keeps no drafts while its tokens are early, so its first drawing row speaks for all of them.
const std::map<int, float>& bias_of(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  return sequence.is_early(chunk.decodes() ? chunk.begin + 1 : chunk.end) ? sequence.early_bias
                                                                          : sequence.params.logit_bias;
}

// With its lists not yet placed.
Adjustment adjustment_of(const Chunk& chunk) {
  const SamplingParams& params = chunk.sequence->params;
  return {.presence = params.presence_penalty,
          .frequency = params.frequency_penalty,
          .repetition = params.repetition_penalty,
          .prompt_tokens = chunk.sequence->prompt_tokens,
          .bias_count = static_cast<int>(bias_of(chunk).size()),
          .mask = params.masked ? 0 : -1};
}

SampleRule drawing_rule(const Chunk& chunk, int history, WordWriter& writer) {
  const SamplingParams& params = chunk.sequence->params;
  Adjustment adjustment = adjustment_of(chunk);
  adjustment.pages = history;
  adjustment.biases = writer.place();
  for (const auto& [token, bias] : bias_of(chunk)) writer.append(std::array{token, std::bit_cast<int>(bias)});
  if (params.masked) adjustment.mask = writer.append(chunk.sequence->mask);
  return {.temperature = params.temperature,
          .top_p = params.top_p,
          .top_k = params.top_k,
          .seed = params.seed.value_or(0),
          .min_p = params.min_p,
          .likeliest = params.top_logprobs,
          .adjustment = adjustment};
}

TopLogprobs top_logprobs(const SampledRows& rows, int row, int count) {
  TopLogprobs top;
  for (const Sample& sample : std::span(rows.likeliest + row * SampleOp::kMaxLikeliest, count))
    top.emplace_back(sample.token, sample.logprob);
  return top;
}

}  // namespace

bool adjusts_logits(const Chunk& chunk) { return chunk.samples && adjustment_of(chunk).active(); }

size_t max_rule_words(int vocab) { return 2 * SamplingParams::kMaxBiases + ceil_div(vocab, 32); }

void write_rules(const Chunk& chunk, int history, WordWriter& writer, SampleRule* rules) {
  const Sequence& sequence = *chunk.sequence;
  const int drawing = chunk.samples ? chunk.drafts() + 1 : 0;
  for (int row = 0; row < chunk.rows - drawing; ++row) {
    rules[row] = {.given = sequence.tokens[chunk.end - chunk.rows + row + 1],
                  .likeliest = sequence.params.prompt_logprobs.value_or(0)};
  }
  if (chunk.samples) std::fill_n(rules + chunk.rows - drawing, drawing, drawing_rule(chunk, history, writer));
}

void SampledRows::add_score(int row, Sequence& sequence) const {
  sequence.run.prompt_logprobs.push_back(samples[row].logprob);
  if (const int count = sequence.params.prompt_logprobs.value_or(0); count > 0)
    sequence.run.prompt_top_logprobs.push_back(top_logprobs(*this, row, count));
}

Generated SampledRows::event(int row, Sequence& sequence) const {
  return {.request = sequence.id,
          .token = samples[row].token,
          .logprob = samples[row].logprob,
          .top_logprobs = top_logprobs(*this, row, sequence.params.top_logprobs),
          .prompt_logprobs = std::exchange(sequence.run.prompt_logprobs, {}),
          .prompt_top_logprobs = std::exchange(sequence.run.prompt_top_logprobs, {})};
}

}  // namespace expertly
