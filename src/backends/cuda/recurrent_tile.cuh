// What the token-by-token recurrence needs of one head's next few tokens, and how its warps work that out.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/teams.cuh"
#include "backends/ptx/memory.cuh"
#include "ops/recurrent.h"

namespace expertly::gpu {

constexpr int kTileTokens = 8;

// What a launch knows of its operation. Decoding runs each instruction once, so less code is less time.
enum class Steps : uint8_t {
  any,
  one_token,          // of the usual shape
  one_widened_token,  // likewise: see recurrent_widen.cuh
};

// The delta rule, as every family has it.
inline bool has_usual_shape(const RecurrentOp& op) {
  return op.rule == RecurrentOp::Rule::delta && op.key_width == 128 && op.value_width == 128 &&
         op.tap_count == kConvolutionTaps && !op.query.bias && !op.key.bias && !op.value.bias &&
         !op.replays();
}

// An operation's shape, which is constant where the launch knows it.
template <Steps kSteps>
struct Shape {
  static constexpr bool kAny = kSteps == Steps::any;
  const RecurrentOp& op;

  __device__ int key_width() const { return kAny ? op.key_width : 128; }
  __device__ int value_width() const { return kAny ? op.value_width : 128; }
  __device__ int channels() const { return 2 * key_width() + value_width(); }
  __device__ int tap_count() const { return kAny ? op.tap_count : kConvolutionTaps; }
  __device__ bool replays() const { return kAny && op.replays(); }
  __device__ bool verifies(const StepSequence& sequence) const { return kAny && op.verifies(sequence); }
};

// Queries, keys and values are zero past the head's widths.
template <int kKeys>
struct alignas(16) TokenTile {
  float queries[kTileTokens][kKeys], keys[kTileTokens][kKeys], decay[kTileTokens][kKeys];
  float values[kTileTokens][kMaxValueWidth];
  float gates[kTileTokens][kMaxValueWidth];
  bf16 outputs[kTileTokens][kMaxValueWidth];
  float beta[kTileTokens];
  float skip;
  StepSequence sequence;  // a copy, so that no load of an input waits for another load
  alignas(16) float gain[kMaxValueWidth];
  // The convolutions' inputs after the last token, as a page holds them
  alignas(16) bf16 past[Convolution::kPast * (2 * kKeys + kMaxValueWidth)];
};

// Fills in a tile. A warp takes one part of one token, with a lane for every 32nd channel. A convolution
// reads all its inputs anew, so no part waits for another, and a part's loads are all in flight together.
template <int kKeys, Steps kSteps>
class Stager {
 public:
  enum Part : uint8_t { kQuery, kKey, kValue, kDecay, kGate, kParts };

  __device__ Stager(const RecurrentOp& op, const GateOp& gate, const StepSequence& sequence,
                    TokenTile<kKeys>& tile)
      : op_(op), gate_(gate), sequence_(sequence), tile_(tile) {}

  // Brings a token's inputs into L1, with four lanes for each part.
  __device__ void prefetch_inputs(int index) const {
    const int part = lane() / 4, column = lane() % 4 * 64, token = sequence_.first_token + index;
    if (part <= kValue) {
      const Channels own(op_, part);
      if (column < own.width) ptx::prefetch_l1(own.input.x.at(token, own.own_head) + column);
    } else if (part == kDecay) {
      if (column < op_.time_steps()) ptx::prefetch_l1(op_.time_step.at(token, head()) + column);
    } else if (part == kGate && gate_.heads > 0 && column < shape().value_width()) {
      ptx::prefetch_l1(gate_.gate.at(token, head()) + column);
    }
  }

  // The sequence's token with this index in the step is the tile's token t. A part loads all that the step
  // does not write, and only then waits for the projection before this kernel.
  template <class WidenerOf>
  __device__ __forceinline__ void stage(int part, int t, int index, bool is_last,
                                        const WidenerOf& widener_of) const {
    if (part <= kValue) return convolve(part, t, index, is_last);
    const auto widener = widener_of(part == kGate);
    widener.prepare(head());
    part == kDecay ? stage_decay(t, index, widener) : stage_gate(t, index, widener);
  }

  __device__ static bf16* past_inputs(const RecurrentOp& op, int page) {
    return op.past_inputs + (int64_t{page} * op.heads + head()) * Convolution::kPast * op.channels();
  }

 private:
  static constexpr int kEach = kKeys / 32;

  __device__ static int head() { return static_cast<int>(blockIdx.x); }
  __device__ static int lane() { return opaque_lane(); }
  __device__ Shape<kSteps> shape() const { return {op_}; }
  __device__ void await_inputs() const {
    if (!shape().replays()) grid_dependency_wait();
  }
  __device__ const float* gains() const { return gate_.weight + head() * gate_.weight_step; }

  // The head's query, key or value.
  struct Channels {
    const RecurrentOp::Convolved& input;
    int width, own_head;
    const float *taps, *bias;

    __device__ Channels(const RecurrentOp& op, int part)
        : input(part == kQuery ? op.query
                : part == kKey ? op.key
                               : op.value),
          width(part == kValue ? Shape<kSteps>{op}.value_width() : Shape<kSteps>{op}.key_width()),
          own_head(part == kValue ? head() : op.key_head(head())),
          taps(input.taps + own_head * width * Shape<kSteps>{op}.tap_count()),
          bias(kSteps == Steps::any && input.bias ? input.bias + own_head * width : nullptr) {}
  };

  // Convolution::next's arithmetic, and then the norm.
  __device__ __forceinline__ void convolve(int part, int t, int index, bool is_last) const {
    const Channels own(op_, part);
    const int first_channel = part * shape().key_width() + lane();
    const bf16* x = own.input.x.at(sequence_.first_token + index, own.own_head) + lane();
    const bf16* past = past_inputs(op_, max(sequence_.state.from, 0)) + first_channel;
    const auto inside = [&](int i) { return 32 * i + lane() < own.width; };

    float sums[kEach], taps[kConvolutionTaps][kEach];
    bf16 inputs[kConvolutionTaps][kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[i] = own.bias && inside(i) ? own.bias[32 * i + lane()] : 0;
#pragma unroll
    for (int age = 0; age < kConvolutionTaps; ++age) {
      const bool is_past = index + age < Convolution::kPast && sequence_.state.from != StateSlots::kZero;
      const int tap = age - (kConvolutionTaps - shape().tap_count());
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        inputs[age][i] =
            is_past && inside(i) ? past[(index + age) * shape().channels() + 32 * i] : bf16(0.0F);
        taps[age][i] = tap >= 0 && inside(i) ? own.taps[(32 * i + lane()) * shape().tap_count() + tap] : 0;
      }
    }
    await_inputs();
#pragma unroll
    for (int back = 0; back < kConvolutionTaps; ++back) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (back <= index && inside(i))
          inputs[Convolution::kPast - back][i] = (x - back * own.input.x.stride)[32 * i];
      }
    }

    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int age = 0; age < kConvolutionTaps; ++age)
        sums[i] = fmaf(taps[age][i], static_cast<float>(inputs[age][i]), sums[i]);
      sums[i] *= quick_sigmoid(sums[i]);
      squares = fmaf(sums[i], sums[i], squares);
    }
    const float scale = part == kValue ? 1 : op_.unit_scale(WarpTeam::sum(squares), part == kQuery);
    float* to = (part == kQuery ? tile_.queries[t] : part == kKey ? tile_.keys[t] : tile_.values[t]) + lane();
    bf16* record =
        shape().verifies(sequence_) ? op_.record_of(sequence_.first_token + index, head()) : nullptr;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i < kMaxValueWidth || part != kValue) to[32 * i] = sums[i] * scale;
      if (record && inside(i)) record[first_channel + 32 * i] = inputs[Convolution::kPast][i];
#pragma unroll
      for (int age = 0; age < Convolution::kPast; ++age) {
        if (is_last && inside(i))
          tile_.past[age * shape().channels() + first_channel + 32 * i] = inputs[age + 1][i];
      }
    }
  }

  // The layout of the record is RecurrentOp::replay's.
  template <class Widen>
  __device__ __forceinline__ void stage_decay(int t, int index, const Widen& widen) const {
    const int token = sequence_.first_token + index;
    const int steps = op_.time_steps();
    const bf16* time = op_.time_step.at(token, head());
    const float* bias = op_.time_bias + head() * steps;
    const float a_log = op_.a_log[head()], skip = op_.skip ? op_.skip[head()] : 0;
    const auto channel = [&](int i) { return min(32 * i + lane(), steps - 1); };
    float biased[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) biased[i] = bias[channel(i)];
    await_inputs();
    const bf16 beta = op_.rule == RecurrentOp::Rule::delta ? *op_.beta.at(token, head()) : *time;
    time = widen(token, time);
    bf16 raw[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) raw[i] = time[channel(i)];
    const float rate = expf(a_log);
#pragma unroll
    for (int i = 0; i < kEach; ++i) biased[i] += static_cast<float>(raw[i]);
    float decay = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i == 0 || op_.decays_by_channel) decay = expf(op_.log_decay(rate, biased[i]));
      tile_.decay[t][32 * i + lane()] = decay;
    }
    if (lane() == 0) {
      tile_.beta[t] = op_.beta_from(biased[0], static_cast<float>(beta));
      tile_.skip = skip;
    }
    if (!shape().verifies(sequence_)) return;
    bf16* record = op_.record_of(token, head()) + shape().channels();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i + lane() < steps) record[32 * i + lane()] = raw[i];
    }
    if (lane() == 0) record[steps] = beta;
  }

  template <class Widen>
  __device__ __forceinline__ void stage_gate(int t, int index, const Widen& widen) const {
    if (gate_.heads == 0) return;
    const bf16* raw = gate_.gate.at(sequence_.first_token + index, head());
    float gates[kMaxValueWidth / 32], weights[kMaxValueWidth / 32];
    const auto column = [&](int i) { return min(32 * i + lane(), shape().value_width() - 1); };
#pragma unroll
    for (int i = 0; i < kMaxValueWidth / 32; ++i) weights[i] = gains()[column(i)];
    await_inputs();
    raw = widen(sequence_.first_token + index, raw);
#pragma unroll
    for (int i = 0; i < kMaxValueWidth / 32; ++i) gates[i] = static_cast<float>(raw[column(i)]);
#pragma unroll
    for (int i = 0; i < kMaxValueWidth / 32; ++i) {
      tile_.gates[t][32 * i + lane()] = gate_.factor(gates[i]);
      if (t == 0) tile_.gain[32 * i + lane()] = weights[i];
    }
  }

  const RecurrentOp& op_;
  const GateOp& gate_;
  const StepSequence& sequence_;
  TokenTile<kKeys>& tile_;
};

}  // namespace expertly::gpu
