// Gemma's scheme, with a norm before each block and another after it.
#include "model/residual.h"

namespace expertly {
namespace {

class Sandwich final : public Residual {
 public:
  Sandwich(Layout& layout, const Place& place, const SandwichSpec& spec) : eps_(spec.eps) {
    const int width = place.model.hidden_size;
    before_ = layout.vector(place.name("input_layernorm", "pre_feedforward_layernorm", "norm"), width);
    if (place.site == Site::output) return;
    after_ = layout.vector(place.name("post_attention_layernorm", "post_feedforward_layernorm", ""), width);
    if (place.site == Site::ffn)
      scalar_ = layout.vector(place.prefix + "layer_scalar", 1, Slot::Kind::buffer);
  }

  void read(Program& program, ResidualStream& stream, bf16* x) const override {
    stream.read_sandwiched(program, before_, eps_, x);
  }
  void write(Program& /*program*/, ResidualStream& stream, const bf16* y) const override {
    stream.add_normed(y, after_, scalar_);
  }

 private:
  float eps_;
  const float *before_ = nullptr, *after_ = nullptr, *scalar_ = nullptr;
};

}  // namespace

std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place,
                                        const SandwichSpec& spec) {
  return std::make_unique<Sandwich>(layout, place, spec);
}

}  // namespace expertly
