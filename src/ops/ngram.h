// The operations of ngram_op.h, for a team of any size.
#pragma once

#include "ops/ngram_op.h"
#include "ops/recurrent.h"
#include "ops/run.h"

namespace expertly {

// id_at(i) is the id i tokens back, which is asked for only while i <= position.
template <class IdAt>
EX_HD int ngram_row(const NgramHash& hash, int head, int position, const IdAt& id_at) {
  uint64_t mixed = 0;
  bool ended = false;
  for (int i = 0; i < 2 + head / hash.heads_each; ++i) {
    const int id = ended || i > position ? hash.end_token : id_at(i);
    ended = i > 0 && id == hash.end_token;
    mixed ^= static_cast<uint64_t>(id * hash.multipliers[i]);
  }
  return hash.starts[head] + static_cast<int>(mixed % (hash.starts[head + 1] - hash.starts[head]));
}

inline int members(const LookUpNgramsOp& op) { return op.hash.heads() * op.table.cols / Run::kSize; }

// The table may be in the host's memory, so each member reads its run in one access.
template <class Team>
EX_HD void run_task(Team team, const LookUpNgramsOp& op, int64_t token) {
  const Weights& table = op.table;
  const int* pages = op.pages + op.page_starts[op.sequences.of_token(token).table];
  const int position = op.positions[token], width = op.hash.heads() * table.cols;
  const auto id_at = [&](int back) {
    const int at = position - back;
    return op.history[pages[at / kPageTokens] * kPageTokens + at % kPageTokens];
  };
  for_own_runs(team, width, [&](int col) {
    const int row = ngram_row(op.hash, col / table.cols, position, id_at) - op.first_row;
    const int64_t at = int64_t{row} * table.cols + col % table.cols;
    const bool held = row >= 0 && row < table.rows;
    Run run;
    if (held && table.format == Format::bf16) {
      run = Run::load(reinterpret_cast<const bf16*>(table.codes) + at);
    } else if (held) {
      const uint64_t codes = *reinterpret_cast<const uint64_t*>(table.codes + at);
      run = Run::of([&](int i) { return from_e4m3(static_cast<uint8_t>(codes >> (8 * i))); }) *
            table.scales[row];
    }
    run.store(op.y + token * width + col);
  });
}

inline int members(const GateNgramsOp& op) { return op.streams.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const GateNgramsOp& op, int64_t task) {
  const int64_t token = task / Streams::kCount;
  const int width = op.streams.width, first = static_cast<int>(task % Streams::kCount) * width;
  const bf16* key = op.keys + token * op.stride + first;
  const bf16* value = op.values + token * op.stride;
  Run products;
  for_own_runs(team, width, [&](int col) {
    products.add(Run::load(key + col) * Run::load(op.key_gain + first + col),
                 Run::load(op.queries + task * width + col));
  });
  const float product = products.sum(team);
  const float score = product * inverse_rms(team, key, width, op.eps) / sqrtf(static_cast<float>(width));
  const float gate = quick_sigmoid(score == 0 ? 0 : copysignf(sqrtf(max(fabsf(score), 1e-6F)), score));

  const auto gated = [&](int col) { return Run::load(value + col) * gate; };
  const float factor = inverse_rms(sum_of_squares(team, width, gated), width, op.eps);
  for_own_runs(team, width, [&](int col) {
    const int64_t at = task * width + col;
    Run stream = Run::load(op.streams.data + at);
    stream.add(gated(col), 1);
    stream.store(op.streams.data + at);
    const Run input = gated(col) * factor * Run::load(op.gain + first + col);
    input.store(op.inputs + at);
    if (token < op.recorded) input.store(op.record + at);
  });
}

inline int members(const ConvolveStreamsOp& op) { return op.streams.width / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const ConvolveStreamsOp& op, int64_t task) {
  const int64_t token = task / Streams::kCount;
  const int width = op.streams.width, first = static_cast<int>(task % Streams::kCount) * width;
  const StepSequence& sequence = op.past.sequences.of_token(token);
  const int index = static_cast<int>(token) - sequence.first_token;
  for_own_runs(team, width, [&](int col) {
    Run sum;
    for (int tap = 0; tap < op.tap_count; ++tap) {
      const bf16* input = op.past.at(sequence, index - (op.tap_count - 1 - tap) * op.dilation);
      if (!input) continue;
      const float* taps = op.taps + (first + col) * op.tap_count + tap;
      sum.add(Run::of([&](int i) { return taps[i * op.tap_count]; }), Run::load(input + first + col));
    }
    Run stream = Run::load(op.streams.data + task * width + col);
    stream.add(sum, Run::of([&](int i) { return quick_sigmoid(sum.at[i]); }));
    stream.store(op.streams.data + task * width + col);
  });
}

inline int members(const KeepInputsOp& op) { return op.past.channels / Streams::kCount / Run::kSize; }

template <class Team>
EX_HD void run_task(Team team, const KeepInputsOp& op, int64_t task) {
  const PastInputs& past = op.past;
  const StepSequence& sequence = past.sequences.data[task / Streams::kCount];
  if (task / Streams::kCount < op.verifying && !op.replays) return;
  const int width = past.channels / Streams::kCount, first = static_cast<int>(task % Streams::kCount) * width;
  // The page may be the one that is read. Rows only move towards its start, so this order reads each in time.
  const auto keep = [&](int page, int tokens) {
    for_own_runs(team, width, [&](int col) {
      for (int row = 0; row < past.reach; ++row) {
        const bf16* input = past.at(sequence, tokens - past.reach + row);
        (input ? Run::load(input + first + col) : Run{}).store(past.state(page, row) + first + col);
      }
    });
  };
  const int tokens = op.replays ? sequence.kept : sequence.tokens;
  if (const int before = tokens_before_snapshot(sequence); before > 0 && before <= tokens)
    keep(sequence.state.snapshot, before);
  keep(sequence.state.to, tokens);
}

}  // namespace expertly
