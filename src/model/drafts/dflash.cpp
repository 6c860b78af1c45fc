// DFlash: a few Qwen3 layers that fill in a block of masks. Every layer's cache is made straight from one
// projection of the model's stream, and the block sees that and all of itself.
#include "core/check.h"
#include "model/draft_model.h"

namespace expertly {
namespace {

class Dflash final : public DraftModel {
 public:
  Dflash(Layout& layout, const Shared& model, const DflashSpec& spec)
      : width_(model.spec.hidden_size),
        eps_(std::get<PreNormSpec>(spec.own.layers.front().residual).eps),
        embedding_(model.embedding) {
    traits_ = {.cache = static_cast<int>(layout.caches().size()),
               .layers = static_cast<int>(spec.own.layers.size()),
               .taps = spec.taps,
               .mask_token = spec.mask_token,
               .most_drafts = min(spec.block_size - 1, kMaxDrafts),
               .output_head = cheaper_copy(layout, model.output_head)};
    layout.for_drafts([&] {
      const std::string prefix = kDraftPrefix;
      fusion_ = layout.linear({prefix + "fc", width_}, static_cast<int>(spec.taps.size()) * width_,
                              Slot::Kind::precise);
      hidden_norm_ = layout.vector(prefix + "hidden_norm", width_);
      for (const LayerSpec& layer : spec.own.layers)
        layers_.emplace_back(layout, fmt::format("{}layers.{}.", prefix, layers_.size()), spec.own, layer);
      output_norm_ = layout.vector(prefix + "norm", width_);
    });
  }

  void emit_fusion(Program& program, const Step& step) const override {
    program.add(product(fusion_, step.tokens, step.taps, step.hidden));
    program.add(normalized(hidden_norm_, eps_, step.tokens, width_, {step.hidden}, step.hidden, width_));
  }

  void emit(Program& program, const Step& step, Hidden hidden, const int* /*iota*/) const override {
    if (step.only_caches) {
      for (const Layer& layer : layers_) layer.mixer()->emit(program, step, hidden.rows, nullptr);
      return;
    }
    const Program::Scope scope(program);
    ResidualStream stream(program, step.tokens, step.token_ids, embedding_, 1);
    bf16* y = program.buffers().take<bf16>(size_t{1} * step.tokens * width_);
    for (const Layer& layer : layers_) layer.emit(program, step, stream, y, nullptr);
    stream.read(program, output_norm_, eps_, step.hidden);
  }

 private:
  int width_;
  float eps_;
  Weights embedding_, fusion_;
  const float *hidden_norm_ = nullptr, *output_norm_ = nullptr;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<DraftModel> make_draft(Layout& layout, const DraftModel::Shared& model,
                                       const DflashSpec& spec) {
  return std::make_unique<Dflash>(layout, model, spec);
}

}  // namespace expertly
