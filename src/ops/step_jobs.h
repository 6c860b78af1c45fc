// The first and last jobs of an engine step. With them the device tracks each sequence's length and next
// tokens, so the host can launch a step before it knows what the step before sampled, or how much it kept.
#pragma once

#include "core/common.h"
#include "ops/cache.h"
#include "ops/sample_op.h"

namespace expertly {

constexpr int kMaxDrafts = 15;

// What the device knows of a running sequence. The step that samples for it leaves this for the next.
struct Cursor {
  int length;                  // of what the cache holds
  int tokens[1 + kMaxDrafts];  // the sampled token, and the drafts that follow it
};

// One sequence's part of a step.
struct StepSequence {
  static constexpr int kAtCursor = -1;

  int cursor = 0;
  int begin = 0;  // the first position. BeginStep replaces kAtCursor, and takes the tokens from there too
  int limit = 0;  // tokens at this position or later are padding
  int first_token = 0, tokens = 0;
  int first_row = 0, rows = 0;  // of logits, for its last tokens
  int table = 0;                // its index in Batch::page_starts
  bool samples = false;
  int drafts = 0;    // its last tokens, each kept only if the row before it samples the same
  int max_kept = 0;  // of the drafts
  int kept = 0;      // of all its tokens. AcceptTokens adds the drafts that it keeps
  StateSlots state{};
};

// Works out each token's id, position and cache slots, and notes the id for penalties and drafts.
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
      const int id = cursor ? cursor->tokens[i] : ids[token];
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

  int64_t tasks() const { return ceil_div(count, kSequencesEach); }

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
      while (accepted < most && drafted[accepted] == drawn[accepted]) ++accepted;
      own.kept += accepted;
      cursors[own.cursor].length = own.begin + own.kept;
      cursors[own.cursor].tokens[0] = drawn[accepted];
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

// Drafts from a sequence's own text: what followed the latest of the longest earlier matches of its end.
struct LookUpDrafts {
  static constexpr int kMaxMatch = 8;

  int count, drafts;
  const StepSequence* sequences;
  Cursor* cursors;
  const int* page_starts;  // of group 0
  const int* pages;
  const int* history;

  int64_t tasks() const { return count; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const StepSequence own = sequences[task];
    const int last = own.begin + own.kept;  // the position of the sampled token
    if (!own.samples || last > own.limit) return;
    int* next = cursors[own.cursor].tokens;
    const int* table = pages + page_starts[own.table];
    const auto text = [&](int at) {
      return at >= last ? next[at - last] : history[table[at / kPageTokens] * kPageTokens + at % kPageTokens];
    };
    uint64_t best = 0;  // the match's length, and then where it ends
    for (int end = team.rank(); end < last; end += team.size()) {
      int length = 0;
      while (length < min(end + 1, kMaxMatch) && text(end - length) == text(last - length)) ++length;
      best = max(best, static_cast<uint64_t>(length) << 32 | static_cast<uint32_t>(end));
    }
    const auto end = static_cast<int>(static_cast<uint32_t>(team.max(best)));
    if (team.rank() != 0) return;
    for (int i = 1; i <= drafts; ++i) next[i] = text(end + i);
  }
};

}  // namespace expertly
