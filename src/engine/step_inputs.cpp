#include "engine/step_inputs.h"

#include <algorithm>
#include <bit>

namespace expertly {
namespace {

// For the token that follows the chunk.
const std::map<int, float>& bias_of(const Chunk& chunk) {
  const Sequence& sequence = *chunk.sequence;
  const bool early = chunk.end - sequence.prompt_tokens < sequence.params.min_tokens;
  return early ? sequence.early_bias : sequence.params.logit_bias;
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

// Appends to StepInputs::words.
class WordWriter {
 public:
  explicit WordWriter(int* words) : words_(words), end_(words) {}

  int place() const { return static_cast<int>(end_ - words_); }
  const int* end() const { return end_; }

  // Returns where the list starts.
  int append(std::span<const int> list) {
    const int start = place();
    end_ = std::ranges::copy(list, end_).out;
    return start;
  }

 private:
  int* words_;
  int* end_;
};

SampleRule drawing_rule(const Chunk& chunk, int pages, WordWriter& writer) {
  const SamplingParams& params = chunk.sequence->params;
  Adjustment adjustment = adjustment_of(chunk);
  adjustment.pages = pages;
  adjustment.biases = writer.place();
  for (const auto& [token, bias] : bias_of(chunk)) writer.append(std::array{token, std::bit_cast<int>(bias)});
  if (params.masked) adjustment.mask = writer.append(chunk.sequence->mask);
  return {.temperature = params.temperature,
          .top_p = params.top_p,
          .top_k = params.top_k,
          .position = chunk.end,
          .seed = params.seed.value_or(0),
          .min_p = params.min_p,
          .likeliest = params.top_logprobs,
          .adjustment = adjustment};
}

void note_lengths(std::span<const Chunk> decoding, StepShape& shape) {
  constexpr int kWorthSplitting = 3072;
  int64_t keys = 0;
  int most = 0;
  for (const Chunk& chunk : decoding) {
    keys += chunk.end;
    most = max(most, chunk.end);
  }
  shape.has_long_context = most > Batch::kLongContext;
  shape.skewed = most > kWorthSplitting && most * std::ssize(decoding) > 3 * keys;
}

}  // namespace

StepShape StepShape::of(std::span<const Chunk> chunks, const Limits& limits) {
  StepShape shape{.sequences = static_cast<int>(chunks.size())};
  for (const Chunk& chunk : chunks) {
    shape.tokens += chunk.tokens();
    shape.rows += chunk.rows;
    shape.adjusts |= chunk.samples && adjustment_of(chunk).active();
  }
  while (shape.decoding < shape.sequences && chunks[shape.decoding].tokens() == 1) ++shape.decoding;
  note_lengths(chunks.first(shape.decoding), shape);
  for (const Chunk& chunk : chunks.subspan(shape.decoding)) {
    shape.prompt_pages += ceil_div(chunk.end, kPageTokens);
    shape.prompt_pairs += chunk.tokens() * (int64_t{chunk.begin} + chunk.end + 1) / 2;
  }
  if (shape.decodes()) {
    const int spacing = max(static_cast<int>(std::bit_floor(chunks.size())) / 8, 1);
    shape.tokens = shape.rows = shape.decoding = shape.sequences =
        min(round_up(shape.sequences, spacing), limits.sequences);
  }
  return shape;
}

StepInputs::StepInputs(Carver& memory, const StepShape& shape)
    : first_place(memory.take<int>(1)),
      token_ids(memory.take<int>(shape.tokens)),
      positions(memory.take<int>(shape.tokens)),
      cache_slots(memory.take<int>(shape.tokens)),
      token_starts(memory.take<int>(shape.sequences + 1)),
      page_starts(memory.take<int>(shape.sequences)),
      row_tokens(memory.take<int>(shape.rows)),
      rules(memory.take<SampleRule>(shape.rows)),
      words(memory.take<int>(0)) {}

size_t StepInputs::most_bytes(const Limits& limits, int vocab) {
  const size_t words_each =
      ceil_div(limits.context, kPageTokens) + 2 * SamplingParams::kMaxBiases + ceil_div(vocab, 32);
  return carved_size<StepInputs>(StepShape{limits.step_tokens, limits.sequences, limits.step_tokens}) +
         sizeof(int) * limits.sequences * words_each;
}

Batch StepInputs::batch(const StepShape& shape) const {
  return {shape.tokens, shape.sequences,    positions,
          cache_slots,  token_starts,       page_starts,
          words,        shape.decoding,     shape.has_long_context,
          shape.skewed, shape.prompt_pages, shape.prompt_pairs};
}

const void* StepInputs::write(std::span<const Chunk> chunks, const StepShape& shape, int place) const {
  WordWriter writer(words);
  for (int s = 0; const Chunk& chunk : chunks)
    page_starts[s++] =
        writer.append(std::span(chunk.sequence->run.pages).first(ceil_div(chunk.end, kPageTokens)));

  int token = 0;
  int row = 0;
  int s = 0;
  const auto add_row = [&](SampleRule rule) {
    rule.place = place + row;
    rules[row] = rule;
    row_tokens[row++] = token;
  };
  for (const Chunk& chunk : chunks) {
    const Sequence& sequence = *chunk.sequence;
    const int pages = page_starts[s];
    token_starts[s++] = token;
    for (int position = chunk.begin; position < chunk.end; ++position, ++token) {
      token_ids[token] = chunk.fed_row >= 0 ? ~chunk.fed_row : sequence.tokens[position];
      positions[token] = position;
      cache_slots[token] = sequence.slot(position);
      if (chunk.samples && position == chunk.end - 1) {
        add_row(drawing_rule(chunk, pages, writer));
      } else if (position >= chunk.end - chunk.rows) {
        add_row({.given = sequence.tokens[position + 1],
                 .likeliest = sequence.params.prompt_logprobs.value_or(0)});
      }
    }
  }
  // Padding is token 0, alone in page 0.
  for (; s < shape.sequences; ++s, ++token) {
    page_starts[s] = writer.append(std::array{0});
    token_starts[s] = token;
    token_ids[token] = positions[token] = cache_slots[token] = 0;
    add_row({});
  }
  token_starts[s] = token;
  *first_place = place;
  return writer.end();
}

}  // namespace expertly
