// Gated DeltaNet: the delta rule with a decay for each head, where several value heads share a key head.
#include <numeric>

#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/heads.h"
#include "model/mixers/recurrence.h"

namespace expertly {
namespace {

class DeltaNet final : public Mixer {
 public:
  DeltaNet(Layout& layout, const std::string& prefix, int hidden, const DeltaNetSpec& spec) : spec_(spec) {
    // Ranks divide the key heads, each with its value heads.
    const int group = spec.heads / spec.key_heads;
    const int values = group * spec.value_width;
    const int granule = layout.granule(prefix, {"in_proj_qkvz", "in_proj_qkv", "in_proj_z", "out_proj"});
    const bool gates_have_blocks = layout.stores_quantized(prefix, {"in_proj_ba", "in_proj_b", "in_proj_a"});
    const Share own = share_of_heads(spec.key_heads, gates_have_blocks ? 1 : std::gcd(spec.key_width, values),
                                     gates_have_blocks ? kScaleBlock : granule, layout.ranks().rank(),
                                     layout.ranks().size());
    const auto rows = [&](const char* name, int width) {
      return Module::by_rows(prefix + name, own, spec.key_heads, width);
    };
    const auto qkv = [&](const char* name) {
      return Module::by_sections(prefix + name, own, spec.key_heads,
                                 {spec.key_width, spec.key_width, values});
    };

    std::vector<Module> inputs = spec.interleaved
                                     ? std::vector{rows("in_proj_qkvz", 2 * spec.key_width + 2 * values)}
                                     : qkv("in_proj_qkv");
    if (spec.interleaved) {
      inputs.push_back(rows("in_proj_ba", 2 * group).kept_precise());
    } else {
      inputs.insert(inputs.end(), {rows("in_proj_z", values), rows("in_proj_b", group).kept_precise(),
                                   rows("in_proj_a", group).kept_precise()});
    }
    inputs_ = layout.side_by_side(inputs, hidden);

    const auto by_cols = [&](int width) { return Shard::of(Shard::Axis::cols, own, spec.key_heads, width); };
    RecurrentOp op{.key_heads = own.count,
                   .heads = own.count * group,
                   .key_width = spec.key_width,
                   .value_width = spec.value_width,
                   .tap_count = spec.taps};
    share_taps(layout.floats(qkv("conv1d"), spec.taps), {{&op.query, own.count * spec.key_width},
                                                         {&op.key, own.count * spec.key_width},
                                                         {&op.value, own.count * values}});
    op.time_bias = layout.vector(prefix + "dt_bias", op.heads, Slot::Kind::offset, by_cols(group));
    op.a_log = layout.vector(prefix + "A_log", op.heads, Slot::Kind::offset, by_cols(group));
    const GateOp gate{.heads = op.heads,
                      .width = spec.value_width,
                      .function = spec.sigmoid_gate ? GateOp::Function::sigmoid : GateOp::Function::silu,
                      .norm = GateOp::Norm::before,
                      .weight = layout.vector(prefix + "norm", spec.value_width),
                      .eps = spec.eps};
    recurrence_ = {layout, op, gate,
                   layout.linear({prefix + "out_proj", hidden, false, by_cols(values)}, own.count * values),
                   own.parts};
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    bf16* inputs = program.buffers().take<bf16>(size_t{1} * step.tokens * inputs_.width);
    inputs_.emit(program, step.tokens, x, inputs);

    RecurrentOp op = recurrence_.op();
    GateOp gate = recurrence_.gate();
    const int keys = op.key_width, values = op.value_width, group = op.heads / op.key_heads;
    const std::vector<int>& columns = inputs_.columns;
    const auto at = [&](int column, int head_step, int run = INT32_MAX, int run_step = 0) {
      return HeadColumns{inputs + column, inputs_.width, head_step, run, run_step};
    };
    if (spec_.interleaved) {
      // Each key head has its q, k, v and z in turn, and in the other matrix its b and then its a.
      const int each = 2 * keys + 2 * group * values;
      op.query.x = at(0, each);
      op.key.x = at(keys, each);
      op.value.x = at(2 * keys, values, group, each);
      gate.gate = at(2 * keys + group * values, values, group, each);
      op.beta = at(columns[1], 1, group, 2 * group);
      op.time_step = at(columns[1] + group, 1, group, 2 * group);
    } else {
      op.query.x = at(0, keys);
      op.key.x = at(op.key_heads * keys, keys);
      op.value.x = at(2 * op.key_heads * keys, values);
      gate.gate = at(columns.end()[-3], values);
      op.beta = at(columns.end()[-2], 1);
      op.time_step = at(columns.back(), 1);
    }
    recurrence_.emit(program, step, op, gate, y);
  }

  std::string describe() const override {
    return fmt::format("Gated DeltaNet, {} heads of {} x {}", spec_.heads, spec_.key_width,
                       spec_.value_width);
  }

 private:
  DeltaNetSpec spec_;
  SideBySide inputs_;
  Recurrence recurrence_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const DeltaNetSpec& spec) {
  return std::make_unique<DeltaNet>(layout, layer + "linear_attn.", model.hidden_size, spec);
}

}  // namespace expertly
