// The jobs that make drafts. They run after BeginStep and before the model, so each step may have its own
// number of drafts. Whatever they guess, AcceptTokens keeps only what the model would have drawn.
#pragma once

#include "formats/job.h"
#include "ops/step_jobs.h"

namespace expertly {

// The leading sequences of a step, which have drafts to verify, and the places of those.
struct Drafts {
  int count = 0;  // of sequences
  int each = 0;
  const StepSequence* sequences = nullptr;
  int* ids = nullptr;
  const int* cache_slots = nullptr;  // of group 0
  int* history = nullptr;

  // Index 0 is the token that the last step sampled, and the drafts follow it.
  EX_HD int& id(const StepSequence& own, int index) const { return ids[own.first_token + index]; }

  EX_HD void put(const StepSequence& own, int index, int token) const {
    id(own, index) = history[cache_slots[own.first_token + index]] = token;
  }
};

// Drafts what followed the longest match of a sequence's end, in its own text or else in its hint. Of equal
// matches it takes the latest.
struct LookUpDrafts {
  static constexpr int kMaxMatch = 8;

  Drafts drafts;
  const int* page_starts;  // of group 0
  const int* words;

  int64_t tasks() const { return drafts.count; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const StepSequence own = drafts.sequences[task];
    if (own.begin >= own.limit) return;
    const int last = own.begin;
    const int* table = words + page_starts[own.table];
    // The hint has the negative positions. A match there leaves room for all the drafts.
    const auto text = [&](int at) {
      if (at < 0) return words[own.hint + own.hint_tokens + at];
      return at >= last ? drafts.id(own, at - last)
                        : drafts.history[table[at / kPageTokens] * kPageTokens + at % kPageTokens];
    };
    uint64_t best = 0;  // the match's length, and then where it ends
    for (int end = team.rank() - own.hint_tokens; end < last; end += team.size()) {
      if (end < 0 && end + drafts.each >= 0) continue;
      const int most = min(min(end < 0 ? own.hint_tokens + end : end, last) + 1, kMaxMatch);
      int length = 0;
      while (length < most && text(end - length) == text(last - length)) ++length;
      best = max(best, static_cast<uint64_t>(length) << 32 | static_cast<uint32_t>(end + own.hint_tokens));
    }
    const int end = static_cast<int>(static_cast<uint32_t>(team.max(best))) - own.hint_tokens;
    if (team.rank() != 0) return;
    for (int i = 1; i <= drafts.each; ++i) drafts.put(own, i, text(end + i));
  }
};

// What a draft head reads, with a row for each token. At position p it takes the token at p + 1.
struct HeadInputs {
  int* ids;
  int* rows;  // 0, 1, 2 and so on, for the operations that must gather
};

// A draft takes the model's own rule for its position, so that both draw with the same noise.
EX_HD SampleRule rule_for_draft(SampleRule rule, int place) {
  rule.place = place;
  rule.report = {};
  return rule;
}

// A head makes one draft for every sequence in each round. This job takes the last round's drafts, and lays
// out the next round as a step of single tokens.
struct BeginDraftRound {
  static constexpr int kSequencesEach = 256;

  Drafts drafts;
  int round;                // from 0 to drafts.each, which only takes
  const int* sampled;       // by the last round
  const int* step_starts;   // the step's page_starts in the head's group
  const int* pages;         // of the step
  const SampleRule* rules;  // likewise

  HeadInputs inputs;
  int* cursors;
  int* positions;
  int* cache_slots;
  int* page_starts;
  SampleRule* round_rules;

  int64_t tasks() const { return ceil_div(drafts.count, kSequencesEach); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int first = static_cast<int>(task) * kSequencesEach;
    for (int s = first + team.rank(); s < min(first + kSequencesEach, drafts.count); s += team.size()) {
      const StepSequence& own = drafts.sequences[s];
      if (round > 0) drafts.put(own, round, sampled[s]);
      if (round == drafts.each) continue;
      const bool padding = own.begin + round >= own.limit;
      const int position = padding ? 0 : own.begin + round - 1;
      inputs.ids[s] = drafts.id(own, round);
      inputs.rows[s] = s;
      cursors[s] = own.cursor;
      positions[s] = position;
      page_starts[s] = step_starts[own.table];
      const int page = padding ? 0 : pages[page_starts[s] + position / kPageTokens];
      cache_slots[s] = page * kPageTokens + position % kPageTokens;
      round_rules[s] = rule_for_draft(rules[own.first_row + round], s);
    }
  }
};

// A block drafter makes all the drafts in one pass, in which masks hold their places. This job lays that pass
// out or, given what it sampled, takes the drafts.
struct DraftBlock {
  Drafts drafts;
  const int* sampled;       // [drafts.count, drafts.each], or null before the pass
  const SampleRule* rules;  // of the step
  int mask_token;

  HeadInputs inputs;
  int* horizons;            // by token: the last position that it sees, which is the block's last
  int* mask_rows;           // by draft
  SampleRule* block_rules;  // likewise

  int64_t tasks() const { return drafts.count; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const StepSequence& own = drafts.sequences[task];
    for (int i = team.rank(); i <= drafts.each; i += team.size()) {
      const int token = own.first_token + i, draft = static_cast<int>(task) * drafts.each + i - 1;
      if (sampled) {
        if (i > 0) drafts.put(own, i, sampled[draft]);
        continue;
      }
      inputs.ids[token] = i == 0 ? drafts.id(own, 0) : mask_token;
      horizons[token] = own.begin + i >= own.limit ? 0 : min(own.begin + drafts.each, own.limit - 1);
      if (i == 0) continue;
      mask_rows[draft] = token;
      block_rules[draft] = rule_for_draft(rules[own.first_row + i - 1], draft);
    }
  }
};

// After AcceptTokens, gives a head the token that follows each of the step's, and keeps each sequence's last
// hidden state for its next drafts.
struct FollowStep {
  int count;
  const StepSequence* sequences;
  const Cursor* cursors;
  const int* ids;
  HeadInputs inputs;
  int width;
  const bf16* hidden;  // [tokens, width]
  bf16* last_hidden;   // [cursors, width]

  int64_t tasks() const { return count; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const StepSequence own = sequences[task];
    const int next = own.samples ? cursors[own.cursor].token : own.next_token;
    for (int i = team.rank(); i < own.tokens; i += team.size()) {
      const int token = own.first_token + i;
      inputs.ids[token] = i + 1 < own.kept ? ids[token + 1] : next;
      inputs.rows[token] = token;
    }
    if (!own.samples) return;
    const bf16* last = hidden + int64_t{own.first_token + own.kept - 1} * width;
    for (int i = team.rank(); i < width; i += team.size())
      last_hidden[int64_t{own.cursor} * width + i] = last[i];
  }
};

// Copies the residual stream, for a draft that reads it.
struct TapStream {
  const float* stream;
  int rows, cols;
  bf16* y;
  int64_t y_stride;

  int64_t tasks() const { return Strips::count(rows, cols); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    Strips::patch(rows, cols, task).cover<1>(team, [&](int row, int col) {
      y[row * y_stride + col] = bf16(stream[int64_t{row} * cols + col]);
    });
  }
};

// Moves the logits of a draft's smaller vocabulary to the model's ids, by which the sampler's noise goes.
struct SpreadLogits {
  int rows, own_vocab, vocab;
  const float* own;
  const int* offsets;  // [own_vocab]: token i is the model's i + offsets[i]
  float* logits;

  int64_t tasks() const { return rows; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t row) const {
    for (int i = team.rank(); i < vocab; i += team.size()) logits[row * vocab + i] = -INFINITY;
    team.sync();
    for (int i = team.rank(); i < own_vocab; i += team.size()) {
      if (const uint32_t id = i + static_cast<uint32_t>(offsets[i]); id < static_cast<uint32_t>(vocab))
        logits[row * vocab + id] = own[row * own_vocab + i];
    }
  }
};

}  // namespace expertly
