#include "model/layer.h"

namespace expertly {

Layer::Layer(Layout& layout, const std::string& prefix, const ModelSpec& model, const LayerSpec& spec) {
  if (spec.ngram) ngram_.emplace(layout, prefix, model.hidden_size, *spec.ngram);
  if (spec.has_mixer) {
    mixer_residual_ = Residual::make(layout, prefix, Residual::Site::mixer, model, spec.residual);
    mixer_ =
        std::visit([&](const auto& mixer) { return make_mixer(layout, prefix, model, mixer); }, spec.mixer);
  }
  if (!spec.has_ffn) return;
  ffn_residual_ = Residual::make(layout, prefix, Residual::Site::ffn, model, spec.residual);
  if (spec.has_experts && spec.beside_mlp) {
    ffn_.emplace<ParallelFfn>(layout, prefix, model, spec);
  } else if (spec.has_experts) {
    ffn_.emplace<MoeBlock>(layout, prefix + model.names.block + ".", model.moe, model.names);
    if (spec.hashed)
      hash_table_ = layout.ids(prefix + model.names.block + ".gate.tid2eid", model.vocab_size,
                               model.moe.routing.top_k, model.moe.num_experts);
  } else {
    ffn_.emplace<Mlp>(layout, prefix + model.layer_names.mlp + ".", model.hidden_size, spec.dense_size,
                      model.moe.activation,
                      Mlp::Options{.bias = spec.dense_bias, .fused = model.names.fused_mlps});
  }
}

const MoeBlock* Layer::moe() const {
  const auto* parallel = std::get_if<ParallelFfn>(&ffn_);
  return parallel ? &parallel->moe() : std::get_if<MoeBlock>(&ffn_);
}

void Layer::emit_experts(Program& program, const Step& step, const bf16* x, bf16* y, int* experts) const {
  const auto& moe = std::get<MoeBlock>(ffn_);
  if (!hash_table_) return moe.forward(program, step.tokens, x, y, experts, step.group_tokens);
  const Program::Scope scope(program);
  const int top_k = moe.spec().routing.top_k;
  const size_t pairs = size_t{1} * step.tokens * top_k;
  const Choices choices{experts ? experts : program.buffers().take<int>(pairs),
                        program.buffers().take<float>(pairs)};
  program.add(
      LookUpExperts{hash_table_, step.token_ids, step.tokens, top_k, moe.spec().num_experts, choices.ids});
  moe.route(program, step.tokens, x, choices, true);
  moe.forward(program, step.tokens, x, choices, y, step.group_tokens);
}

void Layer::emit(Program& program, const Step& step, ResidualStream& stream, bf16* y, int* experts) const {
  bf16* x = step.hidden;
  const auto inside = [&](const Residual* residual, const auto& block) {
    if (residual) {
      residual->read(program, stream, x);
      block();
      residual->write(program, stream, y);
    }
    if (step.observer) step.observer(residual ? x : nullptr, residual ? y : nullptr);
  };
  if (ngram_) ngram_->emit(program, step, stream);
  inside(mixer_residual_.get(), [&] { mixer_->emit(program, step, x, y); });
  if (step.only_caches) return;
  if (const auto* parallel = std::get_if<ParallelFfn>(&ffn_)) {
    const Program::Scope scope(program);
    const ParallelFfn::Inputs inputs = parallel->request_inputs(program, stream);
    return inside(ffn_residual_.get(), [&] { parallel->emit(program, step, x, inputs, y, experts); });
  }
  inside(ffn_residual_.get(), [&] {
    if (std::holds_alternative<MoeBlock>(ffn_)) return emit_experts(program, step, x, y, experts);
    std::get<Mlp>(ffn_).emit(program, step.tokens, x, y);
  });
}

}  // namespace expertly
