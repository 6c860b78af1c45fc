// The first and last jobs of an engine step. With them the device tracks each sequence's length and next
// token, so the host can launch a step before it knows what the step before sampled, or how much it kept.
#pragma once

#include "core/common.h"
#include "ops/cache.h"
#include "ops/sample_op.h"

namespace expertly {

constexpr int kMaxDrafts = 15;

// What the device knows of a running sequence. The step that samples for it leaves this for the next.
struct Cursor {
  int length;  // of what the cache holds
  int token;   // the sampled one, which comes next
};

// One sequence's part of a step.
struct StepSequence {
  static constexpr int kAtCursor = -1;

  int cursor = 0;
  int begin = 0;  // the first position. BeginStep replaces kAtCursor, and takes the token from there too
  int limit = 0;  // tokens at this position or later are padding
  int first_token = 0, tokens = 0;
  int first_row = 0, rows = 0;  // of logits, for its last tokens
  int table = 0;                // its index in Batch::page_starts
  bool samples = false;
  int drafts = 0;    // its last tokens, each kept only if the row before it samples the same
  int max_kept = 0;  // of the drafts
  int kept = 0;      // of all its tokens. AcceptTokens adds the drafts that it keeps
  StateSlots state{};

  // Only drafters read these.
  int next_token = 0;             // after a prefill that does not sample
  int hint = 0, hint_tokens = 0;  // some text that it may be about to repeat, among the step's words
};

// Works out each token's id, position and cache slots, and notes the id for penalties and drafts. Until a
// drafter replaces them, drafts repeat the token before them.
struct BeginStep {
  int count;
  StepSequence* sequences;
  const Cursor* cursors;
  int tokens, groups, tables;
  const int* page_starts;  // [groups, tables]
  const int* pages;
  int* ids;
  int* positions;
  int* cache_slots;  // [groups, tokens]
  int* history;      // the id in each slot of group 0
  SampleRule* rules;

  int64_t tasks() const { return count; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const StepSequence own = sequences[task];
    const Cursor* cursor = own.begin == StepSequence::kAtCursor ? cursors + own.cursor : nullptr;
    const int begin = cursor ? cursor->length : own.begin;
    for (int i = team.rank(); i < own.tokens; i += team.size()) {
      const int token = own.first_token + i;
      const int id = cursor ? cursor->token : ids[token];
      const bool padding = begin + i >= own.limit;
      const int position = padding ? 0 : begin + i;
      ids[token] = id;
      positions[token] = position;
      for (int group = 0; group < groups; ++group) {
        const int page =
            padding ? 0 : pages[page_starts[group * tables + own.table] + position / kPageTokens];
        const int slot = page * kPageTokens + position % kPageTokens;
        cache_slots[group * tokens + token] = slot;
        if (group == 0) history[slot] = id;
      }
      if (const int row = i - (own.tokens - own.rows); row >= 0)
        rules[own.first_row + row].position = position + 1;
    }
    team.sync();  // every member has read `begin`
    if (team.rank() == 0) sequences[task].begin = begin;
  }
};

// Keeps each sequence's drafts for as long as they equal what was sampled, and moves its cursor. The entries
// of rejected drafts stay in the cache, beyond the sequence's length, until the next step overwrites them.
struct AcceptTokens {
  static constexpr int kSequencesEach = 256;

  int count;
  StepSequence* sequences;
  Cursor* cursors;
  const int* ids;
  const int* sampled;      // by row
  int* report;             // [places]: how many drafts each sequence kept, in the host's pinned memory
  const int* first_place;  // not a value, so that one graph serves either half of `report`

  // For benchmarks on random weights: if not negative, a draft is kept with this chance, right or wrong.
  float simulated_acceptance = -1;

  int64_t tasks() const { return ceil_div(count, kSequencesEach); }

  EX_HD bool is_lucky(const StepSequence& own, int draft) const {
    const uint64_t bits = mix_bits(mix_bits(own.cursor) + own.begin + draft);
    return static_cast<float>(bits >> 40) * 0x1p-24F < simulated_acceptance;
  }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int64_t end = min<int64_t>((task + 1) * kSequencesEach, count);
    for (int64_t s = task * kSequencesEach + team.rank(); s < end; s += team.size()) {
      StepSequence& own = sequences[s];
      if (!own.samples) continue;
      const int* drafted = ids + own.first_token + own.kept;
      const int* drawn = sampled + own.first_row + own.rows - 1 - own.drafts;
      const int most = min(own.max_kept, own.limit - own.begin - own.kept);
      int accepted = 0;
      while (accepted < most &&
             (simulated_acceptance < 0 ? drafted[accepted] == drawn[accepted] : is_lucky(own, accepted)))
        ++accepted;
      own.kept += accepted;
      cursors[own.cursor] = {own.begin + own.kept, drawn[accepted]};
      if (own.drafts > 0) report[*first_place + s] = accepted;
    }
  }
};

// Writes each token's chosen experts, and its slot in group 0, straight into the host's pinned memory.
struct ReportExperts {
  int tokens, layers, top_k;
  const int* ids;  // [layers, tokens, top_k]
  const int* cache_slots;
  uint16_t* report;   // [places, layers, top_k]
  int* report_slots;  // [places]
  const int* first_place;

  int64_t tasks() const { return layers > 0 ? tokens : 0; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t token) const {
    const int64_t place = *first_place + token;
    uint16_t* to = report + place * layers * top_k;
    for (int i = team.rank(); i < layers * top_k; i += team.size())
      to[i] = static_cast<uint16_t>(ids[(int64_t{i / top_k} * tokens + token) * top_k + i % top_k]);
    if (team.rank() == 0) report_slots[place] = cache_slots[token];
  }
};

}  // namespace expertly
