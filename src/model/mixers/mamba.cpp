// Mamba-2.
#include <numeric>

#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/heads.h"
#include "model/mixers/recurrence.h"

namespace expertly {
namespace {

class Mamba final : public Mixer {
 public:
  Mamba(Layout& layout, const std::string& prefix, int hidden, const MambaSpec& spec) : spec_(spec) {
    // Ranks divide the groups, each of which has its own norm. These are the sizes of one.
    const int groups = spec.groups;
    const int heads = spec.heads / groups;
    const int values = heads * spec.head_width;
    const int keys = spec.state_size;
    const Share own =
        share_of_heads(groups, std::gcd(heads, keys), layout.granule(prefix, {"in_proj", "out_proj"}),
                       layout.ranks().rank(), layout.ranks().size());
    const auto by_cols = [&](int width) { return Shard::of(Shard::Axis::cols, own, groups, width); };

    // z, x, B, C and the time step.
    inputs_ = layout.side_by_side(
        Module::by_sections(prefix + "in_proj", own, groups, {values, values, keys, keys, heads}, spec.bias),
        hidden);
    RecurrentOp op{.rule = RecurrentOp::Rule::mamba,
                   .key_heads = own.count,
                   .heads = own.count * heads,
                   .key_width = spec.state_size,
                   .value_width = spec.head_width,
                   .tap_count = spec.taps,
                   .min_time_step = spec.min_time_step,
                   .max_time_step = spec.max_time_step};
    share_taps(layout.floats(Module::by_sections(prefix + "conv1d", own, groups, {values, keys, keys},
                                                 spec.convolution_bias),
                             spec.taps),
               {{&op.value, own.count * values}, {&op.key, own.count * keys}, {&op.query, own.count * keys}});
    op.time_bias = layout.vector(prefix + "dt_bias", op.heads, Slot::Kind::offset, by_cols(heads));
    op.a_log = layout.vector(prefix + "A_log", op.heads, Slot::Kind::offset, by_cols(heads));
    op.skip = layout.vector(prefix + "D", op.heads, Slot::Kind::offset, by_cols(heads));
    const GateOp gate{
        .heads = own.count,
        .width = values,
        .function = GateOp::Function::silu,
        .norm = GateOp::Norm::after,
        .weight = layout.vector(prefix + "norm", own.count * values, Slot::Kind::gain, by_cols(values)),
        .weight_step = values,
        .eps = spec.eps};
    recurrence_ = {
        layout, op, gate,
        layout.linear({prefix + "out_proj", hidden, spec.bias, by_cols(values)}, own.count * values),
        own.parts};
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    bf16* inputs = program.buffers().take<bf16>(size_t{1} * step.tokens * inputs_.width);
    inputs_.emit(program, step.tokens, x, inputs);
    auto next = [&, column = 0](int heads, int width) mutable {
      return HeadColumns{inputs + std::exchange(column, column + heads * width), inputs_.width, width};
    };

    RecurrentOp op = recurrence_.op();
    GateOp gate = recurrence_.gate();
    gate.gate = next(gate.heads, gate.width);
    op.value.x = next(op.heads, op.value_width);
    op.key.x = next(op.key_heads, op.key_width);
    op.query.x = next(op.key_heads, op.key_width);
    op.time_step = next(op.heads, 1);
    recurrence_.emit(program, step, op, gate, y);
  }

  std::string describe() const override {
    return fmt::format("Mamba-2, {} heads of {} x {}", spec_.heads, spec_.state_size, spec_.head_width);
  }

 private:
  MambaSpec spec_;
  SideBySide inputs_;
  Recurrence recurrence_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const MambaSpec& spec) {
  return std::make_unique<Mamba>(layout, layer + model.layer_names.mamba + ".", model.hidden_size, spec);
}

}  // namespace expertly
