#include "model/parallel_ffn.h"

namespace expertly {

ParallelFfn::ParallelFfn(Layout& layout, const std::string& layer, const ModelSpec& model,
                         const LayerSpec& spec)
    : mlp_(layout, layer + "mlp.", model.hidden_size, spec.dense_size, model.moe.activation, {}),
      moe_(layout, layer, model.moe, model.names),
      width_(model.hidden_size),
      eps_(std::get<SandwichSpec>(spec.residual).eps),
      router_gain_(layout.vector(layer + "router.scale", width_, Slot::Kind::factor)),
      expert_scales_(
          layout.vector(layer + "router.per_expert_scale", model.moe.num_experts, Slot::Kind::factor)),
      experts_gain_(layout.vector(layer + "pre_feedforward_layernorm_2", width_)),
      after_mlp_(layout.vector(layer + "post_feedforward_layernorm_1", width_)),
      after_experts_(layout.vector(layer + "post_feedforward_layernorm_2", width_)) {}

ParallelFfn::Inputs ParallelFfn::request_inputs(Program& program, ResidualStream& stream) const {
  const size_t size = size_t{1} * stream.tokens() * width_;
  const Inputs inputs{program.buffers().take<bf16>(size), program.buffers().take<bf16>(size)};
  stream.also_read({inputs.router, router_gain_, 1 / std::sqrt(static_cast<float>(width_))});
  stream.also_read({inputs.experts, experts_gain_});
  return inputs;
}

void ParallelFfn::emit(Program& program, const Step& step, const bf16* x, Inputs inputs, bf16* y,
                       int* ids) const {
  const Program::Scope scope(program);
  const int tokens = step.tokens;
  const int pairs = tokens * moe_.spec().routing.top_k;
  const Choices choices{ids ? ids : program.buffers().take<int>(pairs), program.buffers().take<float>(pairs)};
  bf16* routed = inputs.router;  // which is free once the experts are chosen
  moe_.route(program, tokens, inputs.router, choices);
  program.add(ScaleChoicesOp{pairs, choices.ids, expert_scales_, choices.weights});
  moe_.experts(program, tokens, inputs.experts, choices, routed, step.group_tokens);
  mlp_.emit(program, tokens, x, y);
  program.add(JoinBranchesOp{tokens, width_, eps_, y, after_mlp_, routed, after_experts_});
}

}  // namespace expertly
