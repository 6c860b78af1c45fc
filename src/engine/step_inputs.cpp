#include "engine/step_inputs.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "engine/sample_rules.h"

namespace expertly {

StepShape StepShape::of(std::span<const Chunk> chunks, const Limits& limits) {
  StepShape shape{.sequences = static_cast<int>(chunks.size()), .drafts = chunks.front().drafts()};
  int longest = 0;
  int64_t keys = 0;
  for (const Chunk& chunk : chunks) {
    // Attention decodes a prefill of one token too, unless a longer prefill comes before it.
    if (shape.decoding == shape.tokens && (chunk.decodes() || chunk.tokens == 1)) {
      shape.decoding += chunk.tokens;
      longest = max(longest, chunk.end);
      keys += int64_t{chunk.end} * chunk.tokens;
    } else {
      shape.prompt_pages += ceil_div(chunk.end, kPageTokens);
      shape.prompt_pairs += chunk.tokens * (int64_t{chunk.begin} + chunk.end + 1) / 2;
    }
    shape.tokens += chunk.tokens;
    shape.rows += chunk.rows;
    shape.verifying += chunk.drafts() > 0;
    shape.adjusts |= adjusts_logits(chunk);
  }
  Batch lengths{.decoding = shape.decoding};
  lengths.note_decoding_lengths(longest, keys);
  shape.has_long_context = lengths.has_long_context;
  shape.skewed = lengths.skewed;

  if (shape.is_uniform()) {
    const int width = shape.drafts + 1;
    // Padding chooses experts too. With more of it, one more stream could make fewer tokens.
    const int spacing = chunks.size() < 64 ? 1 : static_cast<int>(std::bit_floor(chunks.size())) / 16;
    const int room = shape.drafts > 0 ? limits.verified_tokens() : limits.step_tokens;
    shape.pad(min(round_up(shape.sequences, spacing), min(limits.sequences, room / width)));
  }
  return shape;
}

void StepShape::pad(int sequence_count) {
  sequences = sequence_count;
  tokens = rows = decoding = sequences * (drafts + 1);
  if (drafts > 0) verifying = sequences;
}

void StepShape::align(std::span<StepShape> groups) {
  const StepShape largest = std::ranges::max(groups, {}, &StepShape::tokens);
  for (const StepShape& shape : groups) {
    if (shape.tokens > 0 && !(shape.is_uniform() && shape.drafts == largest.drafts)) return;
  }
  for (StepShape& shape : groups) {
    shape.drafts = largest.drafts;
    shape.pad(largest.sequences);
  }
}

StepInputs::StepInputs(Carver& memory, const StepShape& shape, int group_count)
    : groups(group_count),
      first_place(memory.take<int>(1)),
      sequences(memory.take<StepSequence>(shape.sequences)),
      token_ids(memory.take<int>(shape.tokens)),
      token_starts(memory.take<int>(shape.tables() + 1)),
      page_starts(memory.take<int>(size_t{1} * groups * shape.tables())),
      row_tokens(memory.take<int>(shape.rows)),
      rules(memory.take<SampleRule>(shape.rows)),
      words(memory.take<int>(0)) {}

size_t StepInputs::max_bytes(const Limits& limits, int groups, int vocab) {
  const StepShape largest{limits.step_tokens, limits.sequences, limits.step_tokens, limits.sequences,
                          limits.drafts};
  const size_t words_each = size_t{1} * groups * ceil_div(limits.context, kPageTokens) +
                            max_rule_words(vocab) + (limits.drafts > 0 ? Sequence::kMaxHintTokens : 0);
  return carved_size<StepInputs>(largest, groups) + sizeof(int) * limits.sequences * words_each;
}

const void* StepInputs::write(std::span<const Chunk> chunks, const StepShape& shape, int place) const {
  WordWriter writer(words);
  const int tables = shape.tables();
  // Padding has the block table {0}, and every one of its tokens lies past its limit.
  const auto chunk_at = [&](int s) { return s < std::ssize(chunks) ? &chunks[s] : nullptr; };
  for (int group = 0; group < groups; ++group) {
    int* starts = page_starts + int64_t{group} * tables;
    for (int s = 0; s < shape.sequences; ++s) {
      const Chunk* chunk = chunk_at(s);
      const int start = chunk ? writer.append(std::span(chunk->sequence->run.cache.tables[group].pages)
                                                  .first(ceil_div(chunk->end, kPageTokens)))
                              : writer.append(std::array{0});
      starts = std::fill_n(starts, s < shape.verifying ? shape.drafts + 1 : 1, start);
    }
  }

  int token = 0;
  int row = 0;
  int table = 0;
  for (int s = 0; s < shape.sequences; ++s) {
    const Chunk* chunk = chunk_at(s);
    StepSequence& own = sequences[s] = {.first_token = token,
                                        .tokens = shape.drafts + 1,
                                        .first_row = row,
                                        .rows = shape.drafts + 1,
                                        .table = table};
    if (chunk) {
      own.cursor = chunk->sequence->run.cursor;
      own.begin = chunk->decodes() ? StepSequence::kAtCursor : chunk->begin;
      own.limit = chunk->end;
      own.tokens = chunk->tokens;
      own.rows = chunk->rows;
      own.samples = chunk->samples;
      own.drafts = chunk->drafts();
      own.max_kept = chunk->max_kept;
      own.kept = chunk->tokens - chunk->drafts();
      own.state = chunk->state;
      if (!chunk->decodes())
        std::copy_n(&chunk->sequence->tokens[chunk->begin], own.tokens, token_ids + token);
      if (!chunk->samples) own.next_token = chunk->sequence->tokens[chunk->end];
      if (own.max_kept > 0) {
        own.hint = writer.append(chunk->sequence->hint);
        own.hint_tokens = static_cast<int>(chunk->sequence->hint.size());
      }
      write_rules(*chunk, page_starts[table], writer, rules + row);
    } else {
      std::fill_n(token_ids + token, own.tokens, 0);
      std::fill_n(rules + row, own.rows, SampleRule{});
    }
    for (int i = 0; i < (s < shape.verifying ? own.tokens : 1); ++i) token_starts[table++] = token + i;
    token += own.tokens;
    std::iota(row_tokens + row, row_tokens + row + own.rows, token - own.rows);
    for (const int end = row + own.rows; row < end; ++row) rules[row].place = place + row;
  }
  token_starts[table] = token;
  *first_place = place;
  return writer.end();
}

StepState::StepState(Carver& memory, const Limits& limits, int groups)
    : cursors(memory.take<Cursor>(limits.sequences)),
      positions(memory.take<int>(limits.step_tokens)),
      cache_slots(memory.take<int>(size_t{1} * groups * limits.step_tokens)),
      sampled(memory.take<int>(limits.step_tokens)) {}

Batch StepState::batch(const StepInputs& inputs, const StepShape& shape, int group) const {
  return {.tokens = shape.tokens,
          .sequences = shape.tables(),
          .positions = positions,
          .cache_slots = cache_slots + int64_t{group} * shape.tokens,
          .token_starts = inputs.token_starts,
          .page_starts = inputs.page_starts + int64_t{group} * shape.tables(),
          .pages = inputs.words,
          .decoding = shape.decoding,
          .has_long_context = shape.has_long_context,
          .skewed = shape.skewed,
          .verifies = shape.verifying > 0,
          .prompt_pages = shape.prompt_pages,
          .prompt_pairs = shape.prompt_pairs};
}

BeginStep StepState::begin(const StepInputs& inputs, const StepShape& shape, int* history) const {
  return {.count = shape.sequences,
          .sequences = inputs.sequences,
          .cursors = cursors,
          .tokens = shape.tokens,
          .groups = inputs.groups,
          .tables = shape.tables(),
          .page_starts = inputs.page_starts,
          .pages = inputs.words,
          .ids = inputs.token_ids,
          .positions = positions,
          .cache_slots = cache_slots,
          .history = history,
          .rules = inputs.rules};
}

AcceptTokens StepState::accept(const StepInputs& inputs, const StepShape& shape, int* report) const {
  return {shape.sequences, inputs.sequences, cursors, inputs.token_ids, sampled, report, inputs.first_place};
}

}  // namespace expertly
