#include "ops/recurrent.h"

#include <fmt/format.h>
#include <hwy/targets.h>

#include <cmath>

#include "support/backend_test.h"

namespace expertly::testing {
namespace {

using Rule = RecurrentOp::Rule;

// Gated DeltaNet, Kimi's two decays, Mamba-2, and widths that only the token-by-token kernel takes.
const RecurrentOp kShapes[] = {
    {.key_heads = 1, .heads = 2, .key_width = 128, .value_width = 128},
    {.key_heads = 6, .heads = 12, .key_width = 128, .value_width = 128},  // enough for wide thread blocks
    {.key_heads = 3, .heads = 3, .key_width = 128, .value_width = 64, .decays_by_channel = true},
    {.key_heads = 1,
     .heads = 1,
     .key_width = 128,
     .value_width = 128,
     .decays_by_channel = true,
     .lower_bound = -5},
    {.rule = Rule::mamba,
     .key_heads = 1,
     .heads = 3,
     .key_width = 128,
     .value_width = 64,
     .max_time_step = 1.5F},
    {.key_heads = 2, .heads = 4, .key_width = 24, .value_width = 20, .tap_count = 2},
    {.rule = Rule::mamba, .key_heads = 2, .heads = 2, .key_width = 256, .value_width = 32},
};

// Tokens [begin, end) of the one text that every sequence reads.
struct Piece {
  int begin, end;
  StateSlots state;
  int drafts = 0, wrong = 0;  // its last tokens are drafts, and the last of those are from elsewhere
};

class Recurrent : public BackendTest {
 protected:
  static constexpr int kLength = 150;
  static constexpr int kPages = 8;

  // A row has all queries, keys, values, time steps, betas and gates, in that order.
  void prepare(const RecurrentOp& shape) {
    op_ = shape;
    const bool mamba = shape.rule == Rule::mamba;
    const int keys = shape.key_heads * shape.key_width, values = shape.heads * shape.value_width;
    const int times = shape.heads * (shape.decays_by_channel ? shape.key_width : 1);
    starts_ = {0, keys, 2 * keys, 2 * keys + values};
    for (const int width : {times, shape.heads, values})
      starts_.push_back(starts_.back() + round_up(width, 8));
    width_ = round_up(starts_.back(), 8);
    text_ = random(size_t{1} * kLength * width_);
    taps_ = random(size_t{1} * starts_[3] * shape.tap_count, 0.5);
    bias_ = mamba ? random(starts_[3], 0.3) : Vector(starts_[3]);
    skip_ = mamba ? random(shape.heads) : Vector(shape.heads);
    gain_ = random(shape.value_width);
    // From long memories to almost none.
    time_bias_ = random(times, 3);
    for (double& bias : time_bias_) bias = static_cast<float>(bias - 3);
    time_bias_[0] = -4;
    a_log_ = random(shape.heads);

    const float* taps = upload(cast_to<float>(taps_));
    const float* bias = upload(cast_to<float>(bias_));
    for (int i = 0; RecurrentOp::Convolved* part : {&op_.query, &op_.key, &op_.value}) {
      part->taps = taps + int64_t{starts_[i]} * shape.tap_count;
      part->bias = mamba ? bias + starts_[i] : nullptr;
      ++i;
    }
    op_.time_bias = upload(cast_to<float>(time_bias_));
    op_.a_log = upload(cast_to<float>(a_log_));
    op_.skip = mamba ? upload(cast_to<float>(skip_)) : nullptr;
    op_.states = unwritten<float>(size_t{1} * kPages * values * shape.key_width);
    op_.past_inputs =
        unwritten<bf16>(size_t{1} * kPages * shape.heads * Convolution::kPast * shape.channels());
  }

  // The outputs of the tokens that each run keeps. A run with no state is a graph's padding.
  std::vector<Vector> step(const std::vector<Piece>& runs, bool gated = false) {
    RecurrentOp op = op_;
    std::vector<StepSequence> sequences;
    Vector rows;
    for (const Piece& run : runs) {
      const int tokens = run.end - run.begin;
      op.decoding += op.decoding_tokens() == op.tokens && tokens == 1 + run.drafts;
      if (run.drafts > 0) op.drafts = run.drafts;
      op.verifying += run.drafts > 0;
      const bool padding = run.state.to == 0;
      sequences.push_back({.begin = run.begin,
                           .limit = padding ? 0 : run.end,
                           .first_token = op.tokens,
                           .tokens = tokens,
                           .drafts = padding ? 0 : run.drafts,
                           .kept = padding ? 0 : tokens - run.wrong,
                           .state = run.state});
      op.tokens += tokens;
      append(rows, slice(text_, int64_t{run.begin} * width_, int64_t{tokens - run.wrong} * width_));
      append(rows, random(size_t{1} * run.wrong * width_));
    }
    op.sequence_count = static_cast<int>(runs.size());
    op.sequences = upload(sequences);
    const bf16* x = upload(cast_to<bf16>(rows));
    const auto part = [&](int index, int head_step) {
      return HeadColumns{x + starts_[index], width_, head_step};
    };
    op.query.x = part(0, op.key_width);
    op.key.x = part(1, op.key_width);
    op.value.x = part(2, op.value_width);
    op.time_step = part(3, op.decays_by_channel ? op.key_width : 1);
    op.beta = part(4, 1);
    const int64_t each = int64_t{op.heads} * op.value_width;
    op.y = unwritten<bf16>(op.tokens * each);
    op.record = unwritten<bf16>(size_t{1} * op.decoding_tokens() * op.heads * op.record_width());
    const GateOp gate{.tokens = op.tokens,
                      .heads = op.heads,
                      .width = op.value_width,
                      .y = op.y,
                      .gate = part(5, op.value_width),
                      .function = GateOp::Function::silu,
                      .norm = GateOp::Norm::before,
                      .weight = upload(cast_to<float>(gain_)),
                      .eps = 1e-6F};
    if (projection_) return {project(op, gate)};
    if (!widenings_.empty()) {
      run_together(widened(op, gate));
    } else {
      gated ? run_together({op, gate}) : run(op);
    }
    if (op.verifying > 0) run(op.replay());
    std::vector<Vector> outputs;
    outputs.reserve(sequences.size());
    for (const StepSequence& own : sequences)
      outputs.push_back(read(op.y + own.first_token * each, own.kept * each));
    return outputs;
  }

  // All the tokens' gated outputs, through the projection.
  Vector project(const RecurrentOp& op, const GateOp& gate) {
    const size_t count = size_t{1} * op.tokens * projection_->rows;
    bf16* y = unwritten<bf16>(count);
    std::vector<Op> ops = widened(op, gate);
    const LinearOp last = product(*projection_, op.tokens, op.y, y);
    if (together_) ops.emplace_back(last);
    run_together(ops);
    if (!together_) run(last);
    return read(y, count);
  }

  // The time steps, and with a second matrix the gates, come from the first columns of each row.
  std::vector<Op> widened(RecurrentOp op, GateOp gate) {
    std::vector<Op> ops;
    for (size_t i = widenings_.size(); i-- > 0;) {
      const int rows = widenings_[i].rows;
      bf16* wide = unwritten<bf16>(size_t{1} * op.tokens * rows);
      (i == 0 ? op.time_step : gate.gate) = {wide, rows, op.key_width};
      const LinearOp product{widenings_[i], op.tokens, op.query.x.data + 128 * i, width_, wide, rows};
      together_ ? ops.push_back(product) : run(product);
    }
    ops.insert(ops.end(), {op, gate});
    return ops;
  }

  double input(int token, int column) const {
    return token < 0 ? 0 : text_[size_t{1} * token * width_ + column];
  }

  Vector convolved(int token, int first, int count, bool unit = false) const {
    Vector values(count);
    double squares = 1e-6;
    for (int i = 0; i < count; ++i) {
      double sum = bias_[first + i];
      for (int tap = 0; tap < op_.tap_count; ++tap)
        sum += taps_[(first + i) * op_.tap_count + tap] * input(token + tap + 1 - op_.tap_count, first + i);
      values[i] = sum / (1 + std::exp(-sum));
      squares += values[i] * values[i];
    }
    for (double& value : values) value /= unit ? std::sqrt(squares) : 1;
    return values;
  }

  // The whole text's outputs, in float64.
  Vector expected() const {
    const int keys = op_.key_width, values = op_.value_width;
    const bool delta = op_.rule == Rule::delta;
    std::vector states(op_.heads, std::vector(keys, Vector(values)));
    Vector outputs;
    for (int t = 0; t < kLength; ++t) {
      for (int h = 0; h < op_.heads; ++h) {
        const Vector q = convolved(t, op_.key_head(h) * keys, keys, delta);
        const Vector k = convolved(t, starts_[1] + op_.key_head(h) * keys, keys, delta);
        const Vector v = convolved(t, starts_[2] + h * values, values);
        double step = 0;
        for (int c = 0; c < keys; ++c) {
          const int index = op_.decays_by_channel ? h * keys + c : h;
          const double time = input(t, starts_[3] + index) + time_bias_[index], rate = std::exp(a_log_[h]);
          step = std::min<double>(std::log1p(std::exp(time)), op_.max_time_step);
          const double decay =
              std::exp(op_.lower_bound < 0 ? op_.lower_bound / (1 + std::exp(-rate * time)) : -rate * step);
          for (double& value : states[h][c]) value *= decay;
        }
        const double beta = delta ? 1 / (1 + std::exp(-input(t, starts_[4] + h))) : step;
        for (int j = 0; j < values; ++j) {
          double error = v[j], sum = 0;
          for (int c = 0; c < keys && delta; ++c) error -= k[c] * states[h][c][j];
          for (int c = 0; c < keys; ++c) sum += q[c] * (states[h][c][j] += beta * k[c] * error);
          outputs.push_back(sum / (delta ? std::sqrt(keys) : 1) + skip_[h] * v[j]);
        }
      }
    }
    return outputs;
  }

  RecurrentOp op_;
  std::vector<int> starts_;
  int width_ = 0;
  std::vector<Weights> widenings_;
  std::optional<Weights> projection_;
  bool together_ = false;  // the backend sees them and the recurrence at once
  Vector text_, taps_, bias_, skip_, gain_, time_bias_, a_log_;
};

// Every page starts as NaNs, so a read of one that the step was not given shows.
TEST_P(Recurrent, MatchesTheReferenceAcrossStepsAndFromSnapshots) {
  constexpr int kZero = StateSlots::kZero;
  const std::vector<Piece> steps[] = {
      {{0, 1, {kZero, 1}}, {0, 1, {}}, {0, 37, {kZero, 2}}, {0, 150, {kZero, 3, 4, 64}}, {0, 2, {kZero, 7}}},
      {{1, 2, {1, 1}}, {37, 127, {2, 2}}, {64, 65, {4, 5}}, {2, 4, {7, 7}}},
      {{127, 128, {2, 2, 6, 128}}, {2, 3, {1, 1}}, {65, 140, {5, 5, 3, 128}}, {4, 30, {7, 7}}},
      {{128, 129, {6, 1}}, {128, 150, {3, 7}}, {140, 150, {5, 5}}, {128, 150, {2, 2}}},
  };
  for (const RecurrentOp& shape : kShapes) {
    prepare(shape);
    const Vector all = expected();
    const int64_t each = int64_t{shape.heads} * shape.value_width;
    for (const std::vector<Piece>& runs : steps) {
      const std::vector<Vector> outputs = step(runs);
      for (size_t i = 0; i < runs.size(); ++i) {
        if (runs[i].state.to == 0) continue;
        EXPECT_LT(
            reference::relative_error(outputs[i], slice(all, runs[i].begin * each, std::ssize(outputs[i]))),
            0.01)
            << fmt::format("shape {}, tokens {} to {}", &shape - kShapes, runs[i].begin, runs[i].end);
      }
    }
  }
}

TEST_P(Recurrent, DecodesToThePrefillsBitsWhenBatchInvariant) {
  for (RecurrentOp shape : kShapes) {
    shape.batch_invariant = true;
    prepare(shape);
    const Vector whole = step({{0, 40, {StateSlots::kZero, 1}}}, true)[0];
    Vector pieces = step({{0, 21, {StateSlots::kZero, 2}}}, true)[0];
    for (int t = 21; t < 40; ++t) append(pieces, step({{0, 1, {}}, {t, t + 1, {2, 2}}}, true)[1]);
    EXPECT_TRUE(pieces == whole) << reference::relative_error(pieces, whole);
  }
}

// A rejected draft must take no snapshot: page 7 keeps the one that the prefill makes in the same step.
TEST_P(Recurrent, KeepsOnlyTheAcceptedDrafts) {
  constexpr int kZero = StateSlots::kZero;
  const std::vector<Piece> steps[] = {
      {{0, 60, {kZero, 1}}, {0, 62, {kZero, 2}}, {0, 1, {kZero, 3}}},
      // All are kept, one is, and none is; then padding, and prefills, of which the last may go by chunks.
      {{60, 64, {1, 1, 4, 64}, 3, 0},
       {62, 66, {2, 2, 7, 65}, 3, 2},
       {1, 5, {3, 3}, 3, 3},
       {0, 4, {}, 3},
       {0, 1, {kZero, 5}},
       {0, 70, {kZero, 6, 7, 64}}},
      // No drafts, after several were kept.
      {{64, 65, {1, 1}}, {64, 65, {2, 2}}, {2, 3, {3, 3}}, {70, 71, {6, 6}}},
      // In another order, and more than a tile of them.
      {{3, 19, {3, 3}, 15, 4}, {65, 81, {2, 2}, 15, 15}, {1, 17, {5, 5}, 15, 0}},
      {{15, 16, {3, 3}}, {66, 67, {2, 2}}, {17, 30, {5, 5}}, {64, 80, {4, 1}}, {64, 80, {7, 6}}},
  };
  for (const bool invariant : {false, true}) {
    for (RecurrentOp shape : kShapes) {
      shape.batch_invariant = invariant;
      prepare(shape);
      const Vector all = invariant ? step({{0, 81, {kZero, 1}}}, true)[0] : expected();
      const int64_t each = int64_t{shape.heads} * shape.value_width;
      for (const std::vector<Piece>& runs : steps) {
        const std::vector<Vector> outputs = step(runs, invariant);
        for (size_t i = 0; i < runs.size(); ++i) {
          if (runs[i].state.to == 0) continue;
          const Vector wanted = slice(all, runs[i].begin * each, std::ssize(outputs[i]));
          EXPECT_TRUE(invariant ? outputs[i] == wanted : reference::relative_error(outputs[i], wanted) < 0.01)
              << fmt::format("tokens {} to {}, invariant {}", runs[i].begin, runs[i].end, invariant);
        }
      }
    }
  }
}

TEST_P(Recurrent, GatesAndNormalisesEachHead) {
  for (const bool invariant : {false, true}) {
    for (RecurrentOp shape : kShapes) {
      shape.batch_invariant = invariant;
      prepare(shape);
      const int width = shape.value_width;
      const std::vector<Piece> runs = {{0, 20, {StateSlots::kZero, 1}}};
      const Vector plain = step(runs)[0];
      Vector gated;
      for (int i = 0; i < 20 * shape.heads; ++i) {
        Vector head = reference::rms_norm(slice(plain, int64_t{i} * width, width), gain_, 1e-6);
        for (int j = 0; j < width; ++j) {
          const double gate = input(i / shape.heads, starts_[5] + i % shape.heads * width + j);
          head[j] *= gate / (1 + std::exp(-gate));
        }
        append(gated, head);
      }
      EXPECT_LT(reference::relative_error(step(runs, true)[0], gated), 0.003);
    }
  }
}

TEST_P(Recurrent, WidensItsInputsToTheProductsBits) {
  constexpr int kZero = StateSlots::kZero;
  prepare({.key_heads = 3, .heads = 3, .key_width = 128, .value_width = 128, .decays_by_channel = true});
  const auto decode = [&](bool together) {
    together_ = together;
    Vector all = step({{0, 1, {kZero, 1}}})[0];
    for (const Vector& outputs : step({{1, 2, {1, 1}}, {7, 8, {kZero, 2}}, {2, 3, {kZero, 3}}}))
      append(all, outputs);
    append(all, step({{8, 9, {2, 2}}})[0]);
    return all;
  };
  for (int count = 1; count <= 2; ++count) {
    widenings_.push_back(random_weights({.rows = 3 * 128, .cols = 128}).weights);
    EXPECT_TRUE(decode(true) == decode(false)) << count << " products";
  }
}

TEST_P(Recurrent, GivesAnFp8ProjectionTheSameBitsTogetherAsApart) {
  constexpr int kZero = StateSlots::kZero;
  prepare({.key_heads = 3, .heads = 3, .key_width = 128, .value_width = 128, .decays_by_channel = true});
  projection_ = random_weights({.format = Format::fp8, .rows = 48, .cols = 3 * 128}).weights;
  const auto decode = [&](bool together) {
    together_ = together;
    Vector all = step({{0, 1, {kZero, 1}}})[0];
    append(all, step({{1, 2, {1, 1}}, {7, 8, {kZero, 2}}, {2, 3, {kZero, 3}}})[0]);
    append(all, step({{8, 9, {2, 2}}, {0, 5, {kZero, 4}}})[0]);
    return all;
  };
  EXPECT_TRUE(decode(true) == decode(false));
  widenings_.push_back(random_weights({.rows = 3 * 128, .cols = 128}).weights);
  EXPECT_TRUE(decode(true) == decode(false)) << "with widened time steps";
}

EX_ON_EVERY_BACKEND(Recurrent);

class CpuRecurrent : public Recurrent {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CpuRecurrent, IsRightWithEveryInstructionSet) {
  for (const Rule rule : {Rule::delta, Rule::mamba}) {
    prepare({.rule = rule, .key_heads = 1, .heads = 1, .key_width = 24, .value_width = 124});
    const Vector all = expected();
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      const Vector outputs = step({{0, kLength, {StateSlots::kZero, 1}}})[0];
      EXPECT_LT(reference::relative_error(outputs, all), 0.01) << hwy::TargetName(target);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuRecurrent, ::testing::Values("cpu"), backend_name);

}  // namespace
}  // namespace expertly::testing
