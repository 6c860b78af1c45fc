// Eight neighbouring values of a row, which a team's member reads or writes in one access. Rows must be
// aligned to 16 bytes, and be whole runs.
#pragma once

#include "formats/numbers.h"

namespace expertly {

struct alignas(16) Run {
  static constexpr int kSize = 8;

  float at[kSize] = {};

  template <class Value>
  EX_HD static Run of(const Value& value) {
    Run run;
    EX_UNROLL for (int i = 0; i < kSize; ++i) run.at[i] = value(i);
    return run;
  }

  EX_HD static Run load(const float* from) { return *reinterpret_cast<const Run*>(from); }
  EX_HD static Run load(const bf16* from) {
    const Packed packed = *reinterpret_cast<const Packed*>(from);
    return of([&](int i) { return static_cast<float>(packed.at[i]); });
  }

  EX_HD void store(float* to) const { *reinterpret_cast<Run*>(to) = *this; }
  EX_HD void store(bf16* to) const {
    Packed packed;
    EX_UNROLL for (int i = 0; i < kSize; ++i) packed.at[i] = bf16(at[i]);
    *reinterpret_cast<Packed*>(to) = packed;
  }

  EX_HD Run operator*(const Run& other) const {
    return of([&](int i) { return at[i] * other.at[i]; });
  }
  EX_HD Run operator*(float factor) const {
    return of([&](int i) { return at[i] * factor; });
  }

  EX_HD void add(const Run& a, const Run& b) {
    EX_UNROLL for (int i = 0; i < kSize; ++i) at[i] = fmaf(a.at[i], b.at[i], at[i]);
  }
  EX_HD void add(const Run& a, float factor) {
    EX_UNROLL for (int i = 0; i < kSize; ++i) at[i] = fmaf(a.at[i], factor, at[i]);
  }

  // Of all the team's runs.
  template <class Team>
  EX_HD float sum(Team team) const {
    return team.sum(((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7])));
  }

 private:
  struct alignas(16) Packed {
    bf16 at[kSize];
  };
};

// Calls body(column) for each of this member's runs. They are the same in every call, so a member may read
// back what it wrote without a barrier.
template <class Team, class Body>
EX_HD void for_own_runs(Team team, int width, const Body& body) {
  for (int col = Run::kSize * team.rank(); col < width; col += Run::kSize * team.size()) body(col);
}

EX_HD float inverse_rms(float squares, int width, float eps) {
  return 1 / sqrtf(squares / static_cast<float>(width) + eps);
}

// Of the row whose run at a column is run_at(column).
template <class Team, class RunAt>
EX_HD float sum_of_squares(Team team, int width, const RunAt& run_at) {
  Run squares;
  for_own_runs(team, width, [&](int col) {
    const Run run = run_at(col);
    squares.add(run, run);
  });
  return squares.sum(team);
}

template <class Team>
EX_HD float inverse_rms(Team team, const bf16* row, int width, float eps) {
  return inverse_rms(sum_of_squares(team, width, [&](int col) { return Run::load(row + col); }), width, eps);
}

}  // namespace expertly
