// A RecurrentOp, token by token. A task is one head of one sequence, so bits depend on neither batch nor
// threads.
#include "ops/recurrent.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/cpu/recurrent_state.h"
#include "backends/cpu/vectorise.h"
#include "core/parallel.h"

namespace expertly::cpu {
namespace {

constexpr int kTileTokens = 16;

void normalize(const RecurrentOp& op, float* values, bool is_query) {
  float squares = 0;
  for (int i = 0; i < op.key_width; ++i) squares = fmaf(values[i], values[i], squares);
  const float scale = op.unit_scale(squares, is_query);
  for (int i = 0; i < op.key_width; ++i) values[i] *= scale;
}

void prepare(const RecurrentOp& op, int64_t index, int head, RecurrentToken& token) {
  if (op.rule == RecurrentOp::Rule::delta) {
    normalize(op, token.channels.data(), true);
    normalize(op, token.channels.data() + op.key_width, false);
  }
  const float rate = expf(op.a_log[head]);
  const auto decay = [&](int channel) { return expf(op.log_decay(rate, op.time_of(index, head, channel))); };
  std::fill_n(token.decay.begin(), op.key_width, decay(0));
  for (int i = 1; i < op.time_steps(); ++i) token.decay[i] = decay(i);
  for (int i = 0; i < op.key_width; ++i)
    token.decayed_key[i] = token.channels[op.key_width + i] * token.decay[i];
  token.beta = op.beta_of(index, head);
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
  std::array<RecurrentToken, kTileTokens> tile;
  for (int first = 0, count = 0; first < tokens; first += count) {
    count = min(kTileTokens, (first < snapshot ? snapshot : tokens) - first);
    for (int t = 0; t < count; ++t) {
      for (int c = 0; c < op.channels(); ++c)
        tile[t].channels[c] = convolutions[c].next(static_cast<float>(*convolutions[c].input(first + t)));
      prepare(op, sequence.first_token + first + t, head, tile[t]);
    }
    advance_state(op, head, std::span(tile).first(count), state);
    for (int t = 0; t < count && !op.replays(); ++t) {
      std::ranges::transform(std::span(tile[t].output).first(op.value_width),
                             output(op, sequence.first_token + first + t, head),
                             [](float value) { return bf16(value); });
    }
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
