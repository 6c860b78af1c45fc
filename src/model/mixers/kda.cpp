// Kimi Delta Attention: the delta rule with a decay for each key channel.
#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/heads.h"
#include "model/mixers/recurrence.h"

namespace expertly {
namespace {

class Kda final : public Mixer {
 public:
  Kda(Layout& layout, const std::string& prefix, int hidden, const KdaSpec& spec) : spec_(spec) {
    const int width = spec.width;
    const int granule =
        layout.granule(prefix, {"q_proj", "k_proj", "v_proj", "g_proj", "g_b_proj", "f_b_proj", "o_proj"});
    const bool beta_has_blocks = layout.stores_quantized(prefix, {"b_proj"});
    const Share own =
        share_of_heads(spec.heads, beta_has_blocks ? 1 : width, beta_has_blocks ? kScaleBlock : granule,
                       layout.ranks().rank(), layout.ranks().size());
    const auto rows = [&](const char* name, int each) {
      return Module::by_rows(prefix + name, own, spec.heads, each);
    };
    const auto by_cols = [&](int each) { return Shard::of(Shard::Axis::cols, own, spec.heads, each); };

    // The decay and beta are sensitive, and their matrices are small.
    inputs_ = layout.side_by_side(
        {rows("q_proj", width), rows("k_proj", width), rows("v_proj", width),
         spec.full_rank_gate ? rows("g_proj", width) : Module{prefix + "g_a_proj", width}.kept_precise(),
         Module{prefix + "f_a_proj", width}.kept_precise(), rows("b_proj", 1).kept_precise()},
        hidden);
    time_up_ = layout.linear(rows("f_b_proj", width), width, Slot::Kind::precise);
    if (!spec.full_rank_gate) gate_up_ = layout.linear(rows("g_b_proj", width), width, Slot::Kind::precise);

    RecurrentOp op{.key_heads = own.count,
                   .heads = own.count,
                   .key_width = width,
                   .value_width = width,
                   .tap_count = spec.taps,
                   .decays_by_channel = true,
                   .lower_bound = spec.lower_bound};
    const int channels = own.count * width;
    share_taps(
        layout.floats({rows("q_conv1d", width), rows("k_conv1d", width), rows("v_conv1d", width)}, spec.taps),
        {{&op.query, channels}, {&op.key, channels}, {&op.value, channels}});
    layout.table().join_last(3, prefix + "conv1d");  // as a live model has them
    op.time_bias = layout.vector(prefix + "dt_bias", channels, Slot::Kind::offset, by_cols(width));
    op.a_log = layout.vector(prefix + "A_log", own.count, Slot::Kind::offset, by_cols(1));
    layout.table().allow_padding_of_last(width);  // Kimi K3's files have it
    const GateOp gate{.heads = own.count,
                      .width = width,
                      .norm = GateOp::Norm::before,
                      .weight = layout.vector(prefix + "o_norm", width),
                      .eps = spec.eps};
    recurrence_ = {layout, op, gate,
                   layout.linear({prefix + "o_proj", hidden, false, by_cols(width)}, channels), own.parts};
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    bf16* inputs = program.buffers().take<bf16>(size_t{1} * step.tokens * inputs_.width);
    inputs_.emit(program, step.tokens, x, inputs);
    const auto part = [&](int index, int head_step) {
      return HeadColumns{inputs + inputs_.columns[index], inputs_.width, head_step};
    };
    const auto widened = [&](int index, const Weights& up) {
      bf16* wide = program.buffers().take<bf16>(size_t{1} * step.tokens * up.rows);
      program.add(LinearOp{up, step.tokens, inputs + inputs_.columns[index], inputs_.width, wide, up.rows});
      return HeadColumns{wide, up.rows, spec_.width};
    };

    RecurrentOp op = recurrence_.op();
    GateOp gate = recurrence_.gate();
    op.query.x = part(0, spec_.width);
    op.key.x = part(1, spec_.width);
    op.value.x = part(2, spec_.width);
    gate.gate = spec_.full_rank_gate ? part(3, spec_.width) : widened(3, gate_up_);
    op.time_step = widened(4, time_up_);
    op.beta = part(5, 1);
    recurrence_.emit(program, step, op, gate, y);
  }

  std::string describe() const override {
    return fmt::format("Kimi Delta Attention, {0} heads of {1} x {1}", spec_.heads, spec_.width);
  }

 private:
  KdaSpec spec_;
  SideBySide inputs_;
  Weights time_up_, gate_up_;
  Recurrence recurrence_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const KdaSpec& spec) {
  return std::make_unique<Kda>(layout, layer + model.layer_names.attention + ".", model.hidden_size, spec);
}

}  // namespace expertly
