#include "engine/sample_rules.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace expertly {
namespace {

// A chunk keeps no drafts while its tokens are early, so its first drawing row speaks for all of them.
const std::map<int, float>& bias_of(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  return sequence.is_early(chunk.decodes() ? chunk.begin + 1 : chunk.end) ? sequence.early_bias
                                                                          : sequence.params.logit_bias;
}

// Empty if any token may come next.
const std::vector<int32_t>& mask_of(const Sequence& sequence) {
  return sequence.mask.empty() ? sequence.fixed_mask : sequence.mask;
}

// With its lists not yet placed.
Adjustment adjustment_of(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  return {.presence = sequence.params.presence_penalty,
          .frequency = sequence.params.frequency_penalty,
          .repetition = sequence.params.repetition_penalty,
          .prompt_tokens = sequence.prompt_tokens,
          .bias_count = static_cast<int>(bias_of(chunk).size()),
          .mask = mask_of(sequence).empty() ? -1 : 0,
          .bad_word_tokens = static_cast<int>(sequence.bad_words.size())};
}

SampleRule drawing_rule(const Chunk& chunk, int history, WordWriter& writer) {
  const SamplingParams& params = chunk.sequence->params;
  Adjustment adjustment = adjustment_of(chunk);
  adjustment.pages = history;
  adjustment.biases = writer.place();
  for (const auto& [token, bias] : bias_of(chunk)) writer.append(std::array{token, std::bit_cast<int>(bias)});
  if (adjustment.mask >= 0) adjustment.mask = writer.append(mask_of(*chunk.sequence));
  adjustment.bad_words = writer.append(chunk.sequence->bad_words);
  return {.temperature = params.temperature,
          .top_p = params.top_p,
          .top_k = params.top_k,
          .seed = params.seed.value_or(0),
          .min_p = params.min_p,
          .adjustment = adjustment,
          .report = {.tempered = params.logprobs_mode != LogprobsMode::raw,
                     .truncated = params.logprobs_mode == LogprobsMode::processed,
                     .with_rank = params.return_ranks,
                     .with_candidates = params.return_candidates && params.temperature > 0,
                     .top_count = params.top_logprobs}};
}

// A prompt's tokens were never drawn, so of all the options only the temperature applies to them.
SampleRule scoring_rule(const SamplingParams& params, int token) {
  const bool tempered = params.logprobs_mode != LogprobsMode::raw;
  return {.temperature = tempered ? params.temperature : 0,
          .given = token,
          .report = {.tempered = tempered,
                     .with_rank = params.return_ranks,
                     .top_count = params.prompt_logprobs.value_or(0)}};
}

TopLogprobs top_logprobs_of(const SampleReport& report) {
  TopLogprobs top;
  top.reserve(report.top_count);
  for (const Sample& sample : std::span(report.top_logprobs(), report.top_count)) {
    if (sample.logprob == -INFINITY) break;
    top.emplace_back(sample.token, sample.logprob);
  }
  return top;
}

std::vector<int> candidates_of(const SampleReport& report, int vocab) {
  std::vector<int> ids;
  for (int first = 0; first < vocab; first += 32) {
    for (uint32_t word = report.candidates()[first / 32]; word != 0; word &= word - 1)
      ids.push_back(first + std::countr_zero(word));
  }
  return ids;
}

}  // namespace

bool adjusts_logits(const Chunk& chunk) { return chunk.samples && adjustment_of(chunk).active(); }

size_t max_rule_words(int vocab) {
  return 2 * SamplingParams::kMaxBiases + SamplingParams::kMaxBadWordTokens + ceil_div(vocab, 32);
}

void write_rules(const Chunk& chunk, int history, WordWriter& writer, SampleRule* rules) {
  const Sequence& sequence = *chunk.sequence;
  const int drawing = chunk.samples ? chunk.drafts() + 1 : 0;
  for (int row = 0; row < chunk.rows - drawing; ++row)
    rules[row] = scoring_rule(sequence.params, sequence.tokens[chunk.end - chunk.rows + row + 1]);
  if (chunk.samples) std::fill_n(rules + chunk.rows - drawing, drawing, drawing_rule(chunk, history, writer));
}

void SampledRows::add_score(int row, Sequence& sequence) const {
  const SampleReport& report = rules[row].report;
  sequence.run.prompt_logprobs.push_back(samples[row].logprob);
  if (report.top_count > 0) sequence.run.prompt_top_logprobs.push_back(top_logprobs_of(report));
  if (report.with_rank) sequence.run.prompt_ranks.push_back(*report.rank());
}

Generated SampledRows::event(int row, Sequence& sequence) const {
  const SampleReport& report = rules[row].report;
  Generated event{.request = sequence.id,
                  .token = samples[row].token,
                  .logprob = samples[row].logprob,
                  .top_logprobs = top_logprobs_of(report),
                  .prompt_logprobs = std::exchange(sequence.run.prompt_logprobs, {}),
                  .prompt_top_logprobs = std::exchange(sequence.run.prompt_top_logprobs, {}),
                  .prompt_ranks = std::exchange(sequence.run.prompt_ranks, {}),
                  .rank = report.with_rank ? *report.rank() : 0};
  if (sequence.params.return_candidates)  // a greedy draw has only one
    event.candidates = report.with_candidates ? candidates_of(report, vocab) : std::vector{event.token};
  return event;
}

}  // namespace expertly
