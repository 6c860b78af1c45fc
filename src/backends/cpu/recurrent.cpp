// A RecurrentOp, token by token. A task is one head of one sequence, so bits depend on neither batch nor
// threads.
#include "ops/recurrent.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/vectorise.h"
#include "core/parallel.h"

namespace expertly::cpu {
namespace {

constexpr int kTileTokens = 16;
constexpr int kMaxChannels = 2 * kMaxKeyWidth + kMaxValueWidth;

struct Token {
  std::array<float, kMaxChannels> channels;  // its query, key and value
  std::array<float, kMaxKeyWidth> decay;
  float beta;
};

void normalize(const RecurrentOp& op, float* values, bool is_query) {
  float squares = 0;
  for (int i = 0; i < op.key_width; ++i) squares = fmaf(values[i], values[i], squares);
  const float scale = op.unit_scale(squares, is_query);
  for (int i = 0; i < op.key_width; ++i) values[i] *= scale;
}

void prepare(const RecurrentOp& op, int64_t index, int head, Token& token) {
  if (op.rule == RecurrentOp::Rule::delta) {
    normalize(op, token.channels.data(), true);
    normalize(op, token.channels.data() + op.key_width, false);
  }
  const float rate = expf(op.a_log[head]);
  for (int i = 0; i < op.key_width; ++i)
    token.decay[i] = i == 0 || op.decays_by_channel ? expf(op.log_decay(rate, op.time_of(index, head, i)))
                                                    : token.decay[0];
  token.beta = op.beta_of(index, head);
}

// A state's columns are independent. kCols of them stay in the nearest cache while a tile's tokens pass, and
// their sums stay in registers.
template <int kCols>
void recur(const RecurrentOp& op, std::span<const Token> tile, int head, int col, float* state, bf16* y) {
  const int width = op.value_width;
  for (; col + kCols <= width; col += kCols) {
    for (size_t t = 0; t < tile.size(); ++t) {
      const Token& token = tile[t];
      const float* query = token.channels.data();
      const float* key = query + op.key_width;
      const float* value = key + op.key_width + col;
      float update[kCols] = {};
      for (int k = 0; k < op.key_width && op.rule == RecurrentOp::Rule::delta; ++k) {
        const float decayed_key = key[k] * token.decay[k];
#pragma GCC unroll 32
        for (int c = 0; c < kCols; ++c) update[c] = fmaf(decayed_key, state[k * width + col + c], update[c]);
      }
      float sums[kCols];
      for (int c = 0; c < kCols; ++c) {
        update[c] = token.beta * (value[c] - update[c]);
        sums[c] = op.skip ? op.skip[head] * value[c] : 0;
      }
      for (int k = 0; k < op.key_width; ++k) {
        float* row = state + k * width + col;
        const float decay = token.decay[k], own_key = key[k], own_query = query[k];
#pragma GCC unroll 32
        for (int c = 0; c < kCols; ++c) {
          row[c] = fmaf(own_key, update[c], row[c] * decay);
          sums[c] = fmaf(own_query, row[c], sums[c]);
        }
      }
      if (op.replays()) continue;
      for (int c = 0; c < kCols; ++c) y[t * op.heads * width + col + c] = bf16(sums[c]);
    }
  }
  if constexpr (kCols > 1) recur<1>(op, tile, head, col, state, y);
}

bf16* output(const RecurrentOp& op, int64_t token, int head) {
  return op.replays() ? nullptr : op.y + (token * op.heads + head) * op.value_width;
}

// The layout is RecurrentOp::replay's.
void record(const RecurrentOp& op, const StepSequence& sequence, int head) {
  for (int token = sequence.first_token; token < sequence.first_token + sequence.tokens; ++token) {
    bf16* to = op.record_of(token, head);
    to = std::copy_n(op.query.x.at(token, op.key_head(head)), op.key_width, to);
    to = std::copy_n(op.key.x.at(token, op.key_head(head)), op.key_width, to);
    to = std::copy_n(op.value.x.at(token, head), op.value_width, to);
    to = std::copy_n(op.time_step.at(token, head), op.time_steps(), to);
    if (op.rule == RecurrentOp::Rule::delta) *to = *op.beta.at(token, head);
  }
}

void run_head(const RecurrentOp& op, const StepSequence& sequence, int head) {
  const int elements = op.key_width * op.value_width;
  const bool verifies = op.verifies(sequence);
  thread_local std::vector<float> copy;  // on which drafts are verified
  if (verifies) copy.resize(elements);
  float* state = verifies ? copy.data() : op.state(sequence.state.to, head);
  if (sequence.state.from == StateSlots::kZero) {
    std::fill_n(state, elements, 0.0F);
  } else if (state != op.state(sequence.state.from, head)) {
    std::copy_n(op.state(sequence.state.from, head), elements, state);
  }
  std::array<Convolution, kMaxChannels> convolutions;
  for (int c = 0; c < op.channels(); ++c) convolutions[c] = Convolution(op, sequence, head, c);
  const auto save_inputs = [&](int page) {
    for (int c = 0; c < op.channels(); ++c) convolutions[c].save(op, page, head, c);
  };

  const int snapshot = tokens_before_snapshot(op, sequence), tokens = op.tokens_of(sequence);
  std::array<Token, kTileTokens> tile;
  for (int first = 0, count = 0; first < tokens; first += count) {
    count = min(kTileTokens, (first < snapshot ? snapshot : tokens) - first);
    for (int t = 0; t < count; ++t) {
      for (int c = 0; c < op.channels(); ++c)
        tile[t].channels[c] = convolutions[c].next(static_cast<float>(*convolutions[c].input(first + t)));
      prepare(op, sequence.first_token + first + t, head, tile[t]);
    }
    recur<32>(op, std::span(tile).first(count), head, 0, state,
              output(op, sequence.first_token + first, head));
    if (first + count == snapshot) {
      std::copy_n(state, elements, op.state(sequence.state.snapshot, head));
      save_inputs(sequence.state.snapshot);
    }
  }
  verifies ? record(op, sequence, head) : save_inputs(sequence.state.to);
}

}  // namespace

void recur(const RecurrentOp& op) {
  parallel_for(int64_t{op.sequence_count} * op.heads, [&](int64_t task) {
    const StepSequence& sequence = op.sequences[task / op.heads];
    const auto head = static_cast<int>(task % op.heads);
    // Padding would have several threads write page 0.
    if (sequence.limit > 0) return vectorise([&] { run_head(op, sequence, head); });
    for (int t = 0; t < op.tokens_of(sequence); ++t)
      std::fill_n(output(op, sequence.first_token + t, head), op.value_width, bf16(0.0F));
  });
}

}  // namespace expertly::cpu
