#pragma once

#include "formats/job.h"

namespace expertly {

// A hash layer's choice of experts, which depends on the token's id alone.
struct LookUpExperts {
  const int* table;  // [vocabulary, top_k]
  const int* token_ids;
  int tokens, top_k, experts;
  int* ids;

  int64_t tasks() const { return Strips::count(tokens, top_k); }

  // Loading checks the table, so the remainder matters only with random weights.
  template <class Team>
  EX_HD void operator()(Team team, int64_t task) const {
    Strips::patch(tokens, top_k, task).cover<1>(team, [&](int token, int slot) {
      ids[token * top_k + slot] = (table[int64_t{token_ids[token]} * top_k + slot] & INT32_MAX) % experts;
    });
  }
};

}  // namespace expertly
