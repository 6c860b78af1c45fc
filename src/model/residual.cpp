#include "model/residual.h"

namespace expertly {
namespace {

class PreNorm final : public Residual {
 public:
  PreNorm(const float* weight, const PreNormSpec& spec) : weight_(weight), spec_(spec) {}

  void read(Program& program, ResidualStream& stream, bf16* x) const override {
    stream.read(program, weight_, spec_.eps, x);
  }
  void write(Program& /*program*/, ResidualStream& stream, const bf16* y) const override {
    stream.add(y, spec_.scale);
  }

 private:
  const float* weight_;
  PreNormSpec spec_;
};

}  // namespace

std::unique_ptr<Residual> Residual::make(Layout& layout, const std::string& norm, int width,
                                         const ResidualSpec& spec) {
  return std::visit(
      [&](const PreNormSpec& own) { return std::make_unique<PreNorm>(layout.vector(norm, width), own); },
      spec);
}

ResidualStream::ResidualStream(Program& program, int tokens, const int* token_ids, const Weights& embedding,
                               float scale)
    : next_{.tokens = tokens,
            .width = embedding.cols,
            .x = reinterpret_cast<const bf16*>(embedding.codes),
            .x_stride = embedding.cols,
            .y_stride = embedding.cols,
            .residual = program.buffers().take<float>(max<size_t>(tokens, 2) * embedding.cols),
            .x_scale = scale,
            .token_ids = token_ids},
      spare_row_(next_.residual + embedding.cols) {}

void ResidualStream::add(const bf16* rows, float scale) {
  next_.x = rows;
  next_.x_scale = scale;
}

void ResidualStream::read(Program& program, const float* weight, float eps, bf16* x) {
  next_.weight = weight;
  next_.eps = eps;
  next_.y = x;
  program.add(next_);
  next_.token_ids = nullptr;
  // A single token's stream alternates between two rows. Every thread block of the next GEMV can then repeat
  // the norm for itself, since none overwrites what another has yet to read.
  if (next_.tokens == 1) {
    next_.earlier_residual = next_.residual;
    std::swap(next_.residual, spare_row_);
  }
}

}  // namespace expertly
