// Linear attention with a recurrent state: Gated DeltaNet, Kimi Delta Attention and Mamba-2.
//
// q, k and v pass a short causal convolution and SiLU. Then each head's state S, [key_width, value_width] in
// float32, takes one token after another:
//
//   S = diag(exp(g)) S                   the decay comes first,
//   S += beta k (v - S^T k)^T            or in Mamba-2, which predicts nothing, S += beta k v^T
//   y = S^T q + skip v                   and the read comes last.
//
// Mamba-2 calls q, k and v by the names C, B and x, its key heads groups, and beta its time step.
//
// A sequence that verifies drafts gets its outputs, but its state stays as it was, and its inputs are
// recorded. After AcceptTokens, the operation's replay() takes the tokens that were kept, from the record and
// with the same arithmetic. So no page ever holds an unverified token, and the bits are those of decoding.
#pragma once

#include "ops/gate.h"
#include "ops/step_jobs.h"

namespace expertly {

constexpr int kConvolutionTaps = 4;  // at most

struct RecurrentOp {
  enum class Rule : uint8_t {
    delta,  // q and k are normalised, and beta is a sigmoid
    mamba,
  };
  struct Convolved {
    HeadColumns x;
    const float* taps = nullptr;  // [heads * width, tap_count], the oldest first
    const float* bias = nullptr;
  };

  Rule rule = Rule::delta;
  int key_heads = 0, heads = 0;  // head h uses key head h / (heads / key_heads)
  int key_width = 0, value_width = 0;
  int tap_count = kConvolutionTaps;
  Convolved query{}, key{}, value{};

  // g = -exp(a_log) * softplus(time_step + time_bias) or, with a lower bound, bound * sigmoid(exp(a_log) *
  // that sum).
  HeadColumns time_step{};
  bool decays_by_channel = false;  // a time step and a bias for each key channel, rather than for each head
  const float* time_bias = nullptr;
  const float* a_log = nullptr;  // [heads]
  float lower_bound = 0;
  float min_time_step = 0, max_time_step = Activation::kUnbounded;
  HeadColumns beta{};           // the delta rule's, before its sigmoid
  const float* skip = nullptr;  // [heads]

  int tokens = 0;
  int sequence_count = 0;
  int decoding = 0;               // the leading sequences that have one token each, and perhaps drafts
  int verifying = 0, drafts = 0;  // the leading sequences that have drafts, and how many each has
  const StepSequence* sequences = nullptr;
  bool batch_invariant = false;

  // Each head has its own copy of its key head's past inputs, so that no two heads write the same memory.
  float* states = nullptr;      // [pages, heads, key_width, value_width]
  bf16* past_inputs = nullptr;  // [pages, heads, kConvolutionTaps - 1, channels()]
  bf16* y = nullptr;            // [tokens, heads, value_width]; null in a replay
  bf16* record = nullptr;       // [the verifying sequences' tokens, heads, record_width()]

  // Of one head: its query, its key and its value.
  EX_HD int channels() const { return 2 * key_width + value_width; }
  EX_HD int key_head(int head) const { return head / (heads / key_heads); }
  EX_HD float* state(int page, int head) const {
    return states + (int64_t{page} * heads + head) * key_width * value_width;
  }

  EX_HD int decoding_tokens() const { return decoding + verifying * drafts; }
  EX_HD bool replays() const { return y == nullptr; }
  EX_HD bool verifies(const StepSequence& sequence) const { return sequence.drafts > 0 && !replays(); }
  EX_HD int tokens_of(const StepSequence& sequence) const {
    return replays() ? sequence.kept : sequence.tokens;
  }

  // A head's record of a token has its channels, its time steps and its beta.
  EX_HD int time_steps() const { return decays_by_channel ? key_width : 1; }
  EX_HD int record_width() const { return round_up(channels() + time_steps() + 1, 8); }
  EX_HD bf16* record_of(int64_t token, int head) const {
    return record + (token * heads + head) * record_width();
  }

  RecurrentOp replay() const {
    RecurrentOp op = *this;
    op.sequence_count = op.decoding = verifying;
    op.tokens = op.decoding_tokens();
    op.y = nullptr;
    const auto columns = [&](int first, int heads_apart = 1) {
      return HeadColumns{record + first, int64_t{heads} * record_width(), heads_apart * record_width()};
    };
    op.query.x = columns(0, heads / key_heads);
    op.key.x = columns(key_width, heads / key_heads);
    op.value.x = columns(2 * key_width);
    op.time_step = columns(channels());
    op.beta = columns(channels() + time_steps());
    return op;
  }

  // What a query or a key with this sum of squares is multiplied by.
  EX_HD float unit_scale(float squares, bool is_query) const {
    if (rule == Rule::mamba) return 1;
    return 1 / sqrtf((squares + 1e-6F) * static_cast<float>(is_query ? key_width : 1));
  }

  EX_HD float step_size(float time) const { return min(max(softplus(time), min_time_step), max_time_step); }

  // `rate` is exp(a_log[head]), and `time` the time step with its bias.
  EX_HD float log_decay(float rate, float time) const {
    return lower_bound < 0 ? lower_bound * quick_sigmoid(rate * time) : -rate * step_size(time);
  }

  EX_HD float time_of(int64_t token, int head, int channel = 0) const {
    if (!decays_by_channel) return static_cast<float>(*time_step.at(token, head)) + time_bias[head];
    return static_cast<float>(time_step.at(token, head)[channel]) + time_bias[head * key_width + channel];
  }

  // `time` is the head's time step with its bias, and `raw` its value in `beta`.
  EX_HD float beta_from(float time, float raw) const {
    return rule == Rule::mamba ? step_size(time) : quick_sigmoid(raw);
  }

  EX_HD float beta_of(int64_t token, int head) const {
    return rule == Rule::mamba ? beta_from(time_of(token, head), 0)
                               : beta_from(0, static_cast<float>(*beta.at(token, head)));
  }
};

// The convolution of one of a head's channels, along one sequence.
class Convolution {
 public:
  static constexpr int kPast = kConvolutionTaps - 1;

  Convolution() = default;

  // It reads the weights and the state, and nothing that the step writes.
  EX_HD Convolution(const RecurrentOp& op, const StepSequence& sequence, int head, int channel) {
    const int part = min(channel / op.key_width, 2);
    const RecurrentOp::Convolved& input = part == 0 ? op.query : part == 1 ? op.key : op.value;
    const int own_head = part == 2 ? head : op.key_head(head);
    const int column = channel - part * op.key_width;
    const int row = own_head * (part == 2 ? op.value_width : op.key_width) + column;
    x_ = input.x.at(sequence.first_token, own_head) + column;
    stride_ = static_cast<int>(input.x.stride);
    bias_ = input.bias ? input.bias[row] : 0;
    EX_UNROLL for (int i = 0; i < kConvolutionTaps; ++i) {
      const int tap = i - (kConvolutionTaps - op.tap_count);
      taps_[i] = tap >= 0 ? input.taps[row * op.tap_count + tap] : 0;
    }
    EX_UNROLL for (int i = 0; i < kPast; ++i) {
      const bool fresh = sequence.state.from == StateSlots::kZero;
      past_[i] = fresh ? 0 : static_cast<float>(*stored(op, sequence.state.from, head, channel, i));
    }
  }

  // The input of the sequence's token with this index in the step.
  EX_HD const bf16* input(int index) const { return x_ + int64_t{index} * stride_; }

  // From the sequence's first token in the step, to just before the one with this index.
  EX_HD void skip_to(int index) {
    for (int i = max(index - kPast, 0); i < index; ++i) shift(static_cast<float>(*input(i)));
  }

  // Takes the next input, and returns the output after SiLU.
  EX_HD float next(float x) {
    float sum = bias_;
    EX_UNROLL for (int i = 0; i < kPast; ++i) sum = fmaf(taps_[i], past_[i], sum);
    sum = fmaf(taps_[kPast], x, sum);
    shift(x);
    return sum * quick_sigmoid(sum);
  }

  EX_HD void save(const RecurrentOp& op, int page, int head, int channel) const {
    EX_UNROLL for (int i = 0; i < kPast; ++i) * stored(op, page, head, channel, i) = bf16(past_[i]);
  }

 private:
  EX_HD static bf16* stored(const RecurrentOp& op, int page, int head, int channel, int age) {
    return op.past_inputs + ((int64_t{page} * op.heads + head) * kPast + age) * op.channels() + channel;
  }

  EX_HD void shift(float x) {
    EX_UNROLL for (int i = 0; i + 1 < kPast; ++i) past_[i] = past_[i + 1];
    past_[kPast - 1] = x;
  }

  const bf16* x_;
  int stride_;
  float taps_[kConvolutionTaps], bias_, past_[kPast];
};

// How many of the sequence's tokens in this step come before its snapshot, or 0 if it takes none.
EX_HD int tokens_before_snapshot(const StepSequence& sequence) {
  const int tokens = sequence.state.snapshot_at - sequence.begin;
  return tokens > 0 && tokens <= sequence.tokens ? tokens : 0;
}

// The same, among the tokens with which this operation advances the state.
EX_HD int tokens_before_snapshot(const RecurrentOp& op, const StepSequence& sequence) {
  const int tokens = tokens_before_snapshot(sequence);
  return op.verifies(sequence) || tokens > op.tokens_of(sequence) ? 0 : tokens;
}

constexpr int kMaxKeyWidth = 256;
constexpr int kMaxValueWidth = 128;

}  // namespace expertly
