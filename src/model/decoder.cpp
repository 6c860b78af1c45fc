#include "model/decoder.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/overloaded.h"
#include "model/output_head.h"

namespace expertly {
namespace {

// The tensors that a checkpoint may hold and the decoder does not use.
void skip_unused(SlotTable& table, const ModelSpec& spec) {
  std::vector<std::string> prefixes = {"mtp.",
                                       "vision_tower.",
                                       "visual.",
                                       "model.visual.",
                                       "model.vision_tower.",
                                       "model.embed_vision.",
                                       "model.audio_tower.",
                                       "model.embed_audio.",
                                       "model.multi_modal_projector.",
                                       "vision_model.",
                                       "mm_projector.",
                                       "multi_modal_projector."};
  for (int i = 0; i < std::min(spec.prediction_layers, 16); ++i)
    prefixes.push_back(fmt::format("model.layers.{}.", spec.layers.size() + i));
  table.skip([prefixes, tied = spec.tied_embeddings](std::string_view module) {
    return (tied && module == "lm_head") || std::ranges::any_of(prefixes, [&](const std::string& prefix) {
             return module.starts_with(prefix);
           });
  });
}

}  // namespace

Decoder::Decoder(Layout& layout, const ModelSpec& spec, const DraftSpec& draft)
    : backend_(&layout.backend()), ranks_(layout.ranks()), spec_(spec) {
  embedding_ = layout.fixed(Format::bf16, {{"model.embed_tokens", spec.vocab_size}}, spec.hidden_size);
  for (const LayerSpec& layer : spec.layers)
    layers_.emplace_back(layout, fmt::format("model.layers.{}.", layers_.size()), spec, layer);
  final_norm_ = Residual::make(layout, "model.", Residual::Site::output, spec, spec.layers.back().residual);
  head_ = spec.tied_embeddings
              ? layout.converted("lm_head", embedding_, layout.formats().head().value_or(Format::bf16))
              : layout.linear({"lm_head", spec.vocab_size}, spec.hidden_size, Slot::Kind::precise);
  std::visit(
      Overloaded{[](std::monostate) {},
                 [&](const auto& own) { draft_ = make_draft(layout, {spec, embedding_, head_}, own); }},
      draft);
  caches_ = layout.caches();
  skip_unused(layout.table(), spec);
}

int Decoder::experts_per_token() const {
  return static_cast<int>(std::ranges::count_if(spec_.layers, &LayerSpec::has_experts)) *
         spec_.moe.routing.top_k;
}

void Decoder::emit(Program& program, Step step) const {
  const Program::Scope scope(program);
  if (spec_.shared_budget > 0)
    step.chosen = program.buffers().take<int>(size_t{1} * step.tokens * spec_.shared_budget);
  ResidualStream stream(program, step.tokens, step.token_ids, embedding_, spec_.embedding_scale);
  bf16* y = program.buffers().take<bf16>(size_t{1} * step.tokens * spec_.hidden_size);
  int* experts = step.experts;
  const std::span<const int> taps = draft_ ? draft_->traits().taps : std::span<const int>();
  const auto tap_input_of = [&](size_t layer) {
    for (int64_t i = 0; i < std::ssize(taps); ++i) {
      if (std::cmp_equal(taps[i], layer))
        stream.tap(step.taps + i * spec_.hidden_size, std::ssize(taps) * spec_.hidden_size);
    }
  };
  for (size_t i = 0; i < layers_.size(); ++i) {
    tap_input_of(i);
    layers_[i].emit(program, step, stream, y, experts);
    if (spec_.layers[i].has_experts) experts += int64_t{step.tokens} * spec_.moe.routing.top_k;
  }
  tap_input_of(layers_.size());
  final_norm_->read(program, stream, step.hidden);
  if (draft_ && draft_->traits().streams > 1) stream.copy_streams(program, step.taps);
}

void Decoder::emit_head(Program& program, const Step& step, const int* tokens, int rows,
                        float* logits) const {
  program.add(logits_product(head_, rows, step.hidden, tokens, logits, spec_.logit_scale));
  if (spec_.logit_cap > 0)
    program.add(CapLogitsOp{int64_t{rows} * spec_.vocab_size, spec_.logit_cap, logits});
}

}  // namespace expertly
