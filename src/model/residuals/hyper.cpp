// Manifold-constrained hyper-connections (mHC), as in DeepSeek-V4. ops/streams_op.h has the formulas.
#include "model/residual.h"

namespace expertly {
namespace {

constexpr int kStreams = Streams::kCount;

class HyperConnection final : public Residual {
 public:
  HyperConnection(Layout& layout, const Place& place, const HyperSpec& spec)
      : width_(place.model.hidden_size), spec_(spec) {
    const bool ends = place.site == Site::output;
    if (!ends || spec.ending == HyperSpec::Ending::weighted) {
      rows_ = ends ? kStreams : kStreams * (2 + kStreams);
      const std::string stem = place.name("hc_attn_", "hc_ffn_", "hc_head_");
      // transformers' modules have other names, and DeepSeek's files leave "model." out.
      const auto add_aliases = [&](const std::string& leaf, int slot) {
        layout.table().add_alias(place.name("attn_hc.", "ffn_hc.", "hc_head.hc_") + leaf, slot);
        if (place.prefix == "model.") layout.table().add_alias("hc_head_" + leaf, slot);
      };
      const auto first = static_cast<int>(layout.table().slots().size());
      base_ = layout.vector(stem + "base", rows_, Slot::Kind::offset);
      scale_ = layout.vector(stem + "scale", ends ? 1 : 3, Slot::Kind::offset);
      fn_ = layout.by_columns(Format::bf16_pair, {{.name = stem + "fn", .rows = rows_, .bare = true}},
                              kStreams * width_, Streams::kParts);
      for (int slot = first; const char* leaf : {"base", "scale", "fn"}) add_aliases(leaf, slot++);
    }
    gain_ = layout.vector(place.norm(), width_);
  }

  void read(Program& program, ResidualStream& stream, bf16* x) const override {
    const auto [streams, weights] = stream.widen(program);
    const Program::Scope scope(program);
    const size_t tokens = streams.tokens;
    bf16* rounded = program.buffers().take<bf16>(tokens * kStreams * width_);
    program.add(MixStreamsOp{streams, stream.take_addend(), weights, rounded});
    const float* products = rows_ > 0 ? fn_.emit(program, streams.tokens, rounded) : nullptr;
    program.add(CollapseStreamsOp{streams.tokens, width_, rounded, weights, products, rows_, scale_, base_,
                                  spec_.floor, spec_.sinkhorn_rounds, gain_, spec_.eps, x});
  }
  void write(Program& /*program*/, ResidualStream& stream, const bf16* y) const override { stream.add(y, 1); }

 private:
  int width_;
  HyperSpec spec_;
  int rows_ = 0;
  ByColumns fn_;
  const float *base_ = nullptr, *scale_ = nullptr, *gain_ = nullptr;
};

}  // namespace

std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place, const HyperSpec& spec) {
  return std::make_unique<HyperConnection>(layout, place, spec);
}

}  // namespace expertly
