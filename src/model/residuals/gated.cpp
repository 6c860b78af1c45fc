// Qwen4's gated residual. ops/streams_op.h has the formulas.
#include "model/residual.h"

namespace expertly {
namespace {

class GatedResidual final : public Residual {
 public:
  GatedResidual(Layout& layout, const Place& place, const GatedResidualSpec& spec)
      : spec_(spec), ends_(place.site == Site::output) {
    const std::string prefix =
        place.name("attn_hyper_connection.", "mlp_hyper_connection.", "hyper_connection_mixer.");
    const int all = Streams::kCount * place.model.hidden_size;
    gain_ = layout.gain(prefix + "hc_norm", all, true);
    std::vector<Module> rows = {{prefix + "input_mix_weight_down", spec.rank}};
    if (!ends_) rows.push_back({prefix + "block_inject_weight", Streams::kCount});
    down_ = layout.by_columns(Format::bf16, rows, all, Streams::kParts);
    up_ = layout.linear({prefix + "input_mix_weight_up", all}, spec.rank, Slot::Kind::precise);
  }

  void read(Program& program, ResidualStream& stream, bf16* x) const override {
    const auto [streams, weights] = stream.widen(program);
    const Program::Scope scope(program);
    const int tokens = streams.tokens;
    bf16* normed = program.buffers().take<bf16>(size_t{1} * tokens * up_.rows);
    bf16* gates = program.buffers().take<bf16>(size_t{1} * tokens * up_.rows);
    bf16* inner = program.buffers().take<bf16>(size_t{1} * tokens * spec_.rank);
    program.add(InjectStreamsOp{streams, stream.take_addend(), weights, gain_, spec_.eps, normed});
    const float* products = down_.emit(program, tokens, normed);
    program.add(
        ActivateLowRankOp{tokens, spec_.rank, products, down_.stack.rows, inner, ends_ ? nullptr : weights});
    program.add(product(up_, tokens, inner, gates));
    program.add(GateStreamsOp{tokens, streams.width, gates, normed, x});
  }
  void write(Program& /*program*/, ResidualStream& stream, const bf16* y) const override { stream.add(y, 1); }

 private:
  GatedResidualSpec spec_;
  bool ends_;
  const float* gain_;
  ByColumns down_;
  Weights up_;
};

}  // namespace

std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place,
                                        const GatedResidualSpec& spec) {
  return std::make_unique<GatedResidual>(layout, place, spec);
}

}  // namespace expertly
