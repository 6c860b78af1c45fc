// A multi-token-prediction head, as in DeepSeek-V3: g = norm(layers(W [norm(embedding(token)), norm(h)])).
#include "model/draft_model.h"

namespace expertly {
namespace {

class Mtp final : public DraftModel {
 public:
  Mtp(Layout& layout, const Shared& model, const MtpSpec& spec)
      : width_(model.spec.hidden_size),
        eps_(spec.eps),
        embedding_(reinterpret_cast<const bf16*>(model.embedding.codes)) {
    traits_ = {.cache = static_cast<int>(layout.caches().size()),
               .output_head = cheaper_copy(layout, model.output_head)};
    layout.for_drafts([&] {
      embedding_norm_ = layout.gain(spec.embedding_norm, width_, spec.zero_centred);
      hidden_norm_ = layout.gain(spec.hidden_norm, width_, spec.zero_centred);
      projection_ = layout.linear({spec.projection, width_}, 2 * width_, Slot::Kind::precise);
      for (const auto& [prefix, layer] : spec.layers) layers_.emplace_back(layout, prefix, model.spec, layer);
      output_norm_ = layout.gain(spec.output_norm, width_, spec.zero_centred);
    });
  }

  std::span<const Layer> layers() const override { return layers_; }

  void emit(Program& program, const Step& step, Hidden hidden, const int* iota) const override {
    const Program::Scope scope(program);
    const size_t size = size_t{1} * step.tokens * width_;
    bf16* joined = program.buffers().take<bf16>(2 * size);
    bf16* y = program.buffers().take<bf16>(size);
    program.add(normalized(embedding_norm_, eps_, step.tokens, width_, {embedding_, step.token_ids}, joined,
                           2 * width_));
    program.add(normalized(hidden_norm_, eps_, step.tokens, width_, hidden, joined + width_, 2 * width_));
    program.add(product(projection_, step.tokens, joined, y));

    ResidualStream stream(program, step.tokens, iota, y, width_);
    for (const Layer& layer : layers_) {
      layer.emit(program, step, stream, y, nullptr);
      if (step.only_caches) return;
    }
    stream.read(program, output_norm_, eps_, step.hidden);
  }

 private:
  int width_;
  float eps_;
  const bf16* embedding_;
  const float *embedding_norm_ = nullptr, *hidden_norm_ = nullptr, *output_norm_ = nullptr;
  Weights projection_;
  std::vector<Layer> layers_;
};

}  // namespace

std::unique_ptr<DraftModel> make_draft(Layout& layout, const DraftModel::Shared& model, const MtpSpec& spec) {
  if (spec.wide) return make_wide_mtp(layout, model, spec);
  return std::make_unique<Mtp>(layout, model, spec);
}

}  // namespace expertly
