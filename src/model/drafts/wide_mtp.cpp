// The multi-token-prediction head of DeepSeek-V4 and Qwen4. Its state is all the streams X of a wide
// residual: X_i <- W_h norm(X)_i + W_e norm(embedding(token)), and then its layer.
#include <bit>

#include "model/draft_model.h"

namespace expertly {
namespace {

constexpr int kStreams = Streams::kCount;
constexpr int kWeights = sizeof(StreamWeights) / sizeof(float);

// With these, either scheme adds a block's output to each stream, and mixes nothing.
std::vector<float> plain_addition() {
  StreamWeights weights{};
  for (int i = 0; i < kStreams; ++i) weights.output[i] = weights.mixing[i][i] = 1;
  const auto values = std::bit_cast<std::array<float, kWeights>>(weights);
  return {values.begin(), values.end()};
}

class WideMtp final : public DraftModel {
 public:
  WideMtp(Layout& layout, const Shared& model, const MtpSpec& spec, const MtpSpec::Wide& wide)
      : width_(model.spec.hidden_size),
        norm_width_(wide.norms_each_stream ? width_ : kStreams * width_),
        eps_(spec.eps),
        embedding_(reinterpret_cast<const bf16*>(model.embedding.codes)),
        plain_addition_(layout.constant(plain_addition())) {
    layout.require("this draft", layout.backend().why_not(NormOp{.width = norm_width_}));
    traits_ = {.cache = static_cast<int>(layout.caches().size()),
               .streams = kStreams,
               .output_head = cheaper_copy(layout, model.output_head)};
    layout.for_drafts([&] {
      embedding_norm_ = layout.gain(spec.embedding_norm, width_, spec.zero_centred);
      hidden_norm_ = layout.gain(spec.hidden_norm, norm_width_, spec.zero_centred);
      embedding_projection_ = layout.linear({wide.embedding_projection, width_}, width_, Slot::Kind::precise);
      projection_ = layout.linear({spec.projection, width_}, width_, Slot::Kind::precise);
      for (const auto& [prefix, layer] : spec.layers) layers_.emplace_back(layout, prefix, model.spec, layer);
      ending_ = Residual::make(layout, wide.ending, Residual::Site::output, model.spec,
                               spec.layers.back().second.residual);
    });
  }

  std::span<const Layer> layers() const override { return layers_; }

  void emit(Program& program, const Step& step, Hidden hidden, const int* /*iota*/) const override {
    const Program::Scope scope(program);
    bf16* y = program.buffers().take<bf16>(size_t{1} * step.tokens * width_);
    ResidualStream stream(program, step.tokens, nullptr, y, width_);
    start(program, stream.widen(program), step.token_ids, hidden, y);
    for (const Layer& layer : layers_) {
      layer.emit(program, step, stream, y, nullptr);
      if (step.only_caches) return;
    }
    ending_->read(program, stream, step.hidden);
    stream.copy_streams(program, states(step));
  }

 private:
  // The embedding's term waits in y, as a block's output would, for the first read to add it.
  void start(Program& program, const ResidualStream::Wide& wide, const int* token_ids, Hidden hidden,
             bf16* y) const {
    const Program::Scope scope(program);
    const int tokens = wide.streams.tokens, all = kStreams * width_;
    bf16* normed = program.buffers().take<bf16>(size_t{1} * tokens * all);
    bf16* embedded = program.buffers().take<bf16>(size_t{1} * tokens * width_);
    program.add(Convert{{plain_addition_, DType::f32}, tokens, kWeights, wide.weights, DType::f32});
    for (int column = 0; column < all; column += norm_width_) {
      NormOp norm = normalized(hidden_norm_, eps_, tokens, norm_width_, {hidden.rows + column, hidden.order},
                               normed + column, all);
      norm.x_stride = all;
      program.add(norm);
    }
    program.add(
        LinearOp{projection_, kStreams * tokens, normed, width_, wide.streams.data, width_, DType::f32});
    program.add(normalized(embedding_norm_, eps_, tokens, width_, {embedding_, token_ids}, embedded, width_));
    program.add(product(embedding_projection_, tokens, embedded, y));
  }

  int width_, norm_width_;
  float eps_;
  const bf16* embedding_;
  const float* plain_addition_;
  const float *embedding_norm_ = nullptr, *hidden_norm_ = nullptr;
  Weights embedding_projection_, projection_;
  std::vector<Layer> layers_;
  std::unique_ptr<Residual> ending_;
};

}  // namespace

std::unique_ptr<DraftModel> make_wide_mtp(Layout& layout, const DraftModel::Shared& model,
                                          const MtpSpec& spec) {
  return std::make_unique<WideMtp>(layout, model, spec, spec.wide.value());
}

}  // namespace expertly
