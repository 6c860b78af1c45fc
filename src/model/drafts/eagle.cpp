// EAGLE-3: one Llama layer, whose stream starts from a projection of the model's at a few depths, and whose
// attention reads the next token's embedding beside it.
#include "core/check.h"
#include "model/draft_model.h"

namespace expertly {
namespace {

class Eagle final : public DraftModel {
 public:
  Eagle(Layout& layout, const Shared& model, const EagleSpec& spec)
      : spec_(spec),
        width_(model.spec.hidden_size),
        vocab_(model.spec.vocab_size),
        eps_(std::get<PreNormSpec>(spec.own.layers.front().residual).eps),
        embedding_(model.embedding) {
    traits_ = {.cache = static_cast<int>(layout.caches().size()), .taps = spec.taps};
    if (!spec.has_output_head) traits_.output_head = cheaper_copy(layout, model.output_head);
    layout.for_drafts([&] { declare(layout, kDraftPrefix); });
  }

  void emit_fusion(Program& program, const Step& step) const override {
    const int all = fusion_.cols;
    if (taps_norm_) program.add(NormOp{taps_norm_, eps_, step.tokens, all, step.taps, all, step.taps, all});
    for (bf16* tap = step.taps; const float* norm : tap_norms_) {
      program.add(NormOp{norm, eps_, step.tokens, width_, tap, all, tap, all});
      tap += width_;
    }
    program.add(product(fusion_, step.tokens, step.taps, step.hidden));
  }

  void emit(Program& program, const Step& step, Hidden hidden, const int* iota) const override {
    const Program::Scope scope(program);
    const size_t size = size_t{1} * step.tokens * width_;
    bf16* joined = program.buffers().take<bf16>(2 * size);
    bf16* x = program.buffers().take<bf16>(size);
    bf16* y = program.buffers().take<bf16>(size);
    const Hidden embedded{reinterpret_cast<const bf16*>(embedding_.codes), step.token_ids};
    program.add(normalized(embedding_norm_, eps_, step.tokens, width_, embedded, joined, 2 * width_));
    program.add(normalized(hidden_norm_, eps_, step.tokens, width_, hidden, joined + width_, 2 * width_));
    if (step.only_caches) return attention_->emit(program, step, joined, y);

    if (spec_.norms_residual) {
      program.add(normalized(hidden_norm_, eps_, step.tokens, width_, hidden, y, width_));
      hidden = {y};
    }
    ResidualStream stream(program, step.tokens, hidden.order ? hidden.order : iota, hidden.rows, width_);
    stream.read(program, hidden_norm_, eps_, x);  // which only starts the stream
    attention_->emit(program, step, joined, y);
    stream.add(y, 1);
    stream.read(program, mlp_norm_, eps_, x);
    mlp_->emit(program, step.tokens, x, y);
    stream.add(y, 1);
    if (!spec_.norms_output) stream.tap(step.hidden, width_);
    stream.read(program, output_norm_, eps_, spec_.norms_output ? step.hidden : x);
  }

  void emit_logits(Program& program, Hidden hidden, int rows, float* logits) const override {
    const Program::Scope scope(program);
    if (!spec_.norms_output) {
      bf16* x = program.buffers().take<bf16>(size_t{1} * rows * width_);
      program.add(normalized(output_norm_, eps_, rows, width_, hidden, x, width_));
      hidden = {x};
    }
    if (!offsets_) return DraftModel::emit_logits(program, hidden, rows, logits);
    auto* own = program.buffers().take<float>(size_t{1} * rows * spec_.vocab_size);
    DraftModel::emit_logits(program, hidden, rows, own);
    program.add(SpreadLogits{rows, spec_.vocab_size, vocab_, own, offsets_, logits});
  }

 private:
  void declare(Layout& layout, const std::string& prefix) {
    const auto taps = static_cast<int>(spec_.taps.size());
    if (spec_.norms_all_taps) taps_norm_ = layout.vector(prefix + "input_norm", taps * width_);
    for (int i = 0; i < taps && spec_.norms_each_tap; ++i)
      tap_norms_.push_back(layout.vector(fmt::format("{}fc_norm.{}", prefix, i), width_));
    fusion_ = layout.linear({prefix + "fc", width_}, taps * width_, Slot::Kind::precise);
    if (spec_.has_embedding)
      embedding_ = layout.fixed(Format::bf16, {{prefix + "embed_tokens", vocab_}}, width_);

    const std::string layer = prefix + "layers.0.";
    const LayerSpec& own = spec_.own.layers.front();
    embedding_norm_ = layout.vector(layer + "input_layernorm", width_);
    hidden_norm_ = layout.vector(layer + "hidden_norm", width_);
    attention_ = make_gqa(layout, layer + "self_attn.", 2 * width_, width_, std::get<GqaSpec>(own.mixer));
    mlp_norm_ = layout.vector(layer + "post_attention_layernorm", width_);
    mlp_.emplace(layout, layer + "mlp.", width_, own.dense_size, spec_.own.moe.activation,
                 Mlp::Options{.bias = own.dense_bias});
    output_norm_ = layout.vector(prefix + "norm", width_);

    if (spec_.has_output_head)
      traits_.output_head =
          layout.linear({prefix + "lm_head", spec_.vocab_size}, width_, Slot::Kind::precise);
    if (!spec_.maps_ids) return;
    offsets_ =
        reinterpret_cast<const int*>(layout.vector(prefix + "d2t", spec_.vocab_size, Slot::Kind::optional));
    layout.table().hold_ids(prefix + "d2t", spec_.vocab_size, vocab_);
  }

  EagleSpec spec_;
  int width_, vocab_;
  float eps_;
  Weights embedding_, fusion_;
  std::vector<const float*> tap_norms_;
  const float *taps_norm_ = nullptr, *embedding_norm_ = nullptr, *hidden_norm_ = nullptr;
  const float *mlp_norm_ = nullptr, *output_norm_ = nullptr;
  std::unique_ptr<Mixer> attention_;
  std::optional<Mlp> mlp_;
  const int* offsets_ = nullptr;
};

}  // namespace

std::unique_ptr<DraftModel> make_draft(Layout& layout, const DraftModel::Shared& model,
                                       const EagleSpec& spec) {
  return std::make_unique<Eagle>(layout, model, spec);
}

}  // namespace expertly
