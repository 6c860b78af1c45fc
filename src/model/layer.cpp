#include "model/layer.h"

namespace expertly {
namespace {

std::variant<Mlp, MoeBlock> make_ffn(Layout& layout, const std::string& prefix, const ModelSpec& model,
                                     const LayerSpec& spec) {
  if (spec.has_experts) return MoeBlock(layout, prefix + model.names.block + ".", model.moe, model.names);
  return Mlp(layout, prefix + "mlp.", model.hidden_size, spec.dense_size, model.moe.activation,
             spec.dense_bias);
}

}  // namespace

Layer::Layer(Layout& layout, const std::string& prefix, const ModelSpec& model, const LayerSpec& spec)
    : mixer_residual_(Residual::make(layout, prefix + "input_layernorm", model.hidden_size, spec.residual)),
      mixer_(std::visit([&](const auto& mixer) { return make_mixer(layout, prefix, model, mixer); },
                        spec.mixer)),
      ffn_residual_(
          Residual::make(layout, prefix + "post_attention_layernorm", model.hidden_size, spec.residual)),
      ffn_(make_ffn(layout, prefix, model, spec)) {}

void Layer::emit(Program& program, const Step& step, ResidualStream& stream, bf16* y, int* experts) const {
  bf16* x = step.hidden;
  const auto inside = [&](const Residual& residual, const auto& block) {
    residual.read(program, stream, x);
    block();
    if (step.observer) step.observer(x, y);
    residual.write(program, stream, y);
  };
  inside(*mixer_residual_, [&] { mixer_->emit(program, step, x, y); });
  inside(*ffn_residual_, [&] {
    if (const auto* moe = std::get_if<MoeBlock>(&ffn_))
      return moe->forward(program, step.tokens, x, y, experts);
    std::get<Mlp>(ffn_).emit(program, step.tokens, x, y);
  });
}

}  // namespace expertly
