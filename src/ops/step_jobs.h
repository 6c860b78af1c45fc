// The first and last jobs of an engine step. They let it start before the host has read the step before.
#pragma once

#include "core/common.h"

namespace expertly {

// Replaces each negative id, ~row, with the token that the last step sampled in that row, and notes every
// token beside its KV.
struct FeedTokens {
  static constexpr int kTokensEach = 256;

  int tokens;
  int* ids;
  const int* sampled;
  const int* cache_slots;
  int* history;

  int64_t tasks() const { return ceil_div(tokens, kTokensEach); }

  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    const int64_t end = min<int64_t>((task + 1) * kTokensEach, tokens);
    for (int64_t token = task * kTokensEach + team.rank(); token < end; token += team.size()) {
      if (ids[token] < 0) ids[token] = sampled[~ids[token]];
      history[cache_slots[token]] = ids[token];
    }
  }
};

// Writes the chosen experts, token by token, straight into the host's pinned memory.
struct ReportExperts {
  int tokens, layers, top_k;
  const int* ids;          // [layers, tokens, top_k]
  uint16_t* report;        // [places, layers, top_k]
  const int* first_place;  // not a value, so that one graph serves either half of `report`

  int64_t tasks() const { return layers > 0 ? tokens : 0; }

  template <class Team>
  EX_HD void operator()(Team team, int64_t token) const {
    uint16_t* to = report + (*first_place + token) * layers * top_k;
    for (int i = team.rank(); i < layers * top_k; i += team.size())
      to[i] = static_cast<uint16_t>(ids[(int64_t{i / top_k} * tokens + token) * top_k + i % top_k]);
  }
};

}  // namespace expertly
