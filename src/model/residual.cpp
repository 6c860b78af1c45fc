#include "model/residual.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/overloaded.h"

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

class AttentionResidual final : public Residual {
 public:
  AttentionResidual(Layout& layout, const std::string& mix, const std::string& norm, int width,
                    const AttentionResidualSpec& spec)
      : mix_norm_(layout.vector(mix + "_norm", width)),
        direction_(layout.vector(mix + "_proj", width)),
        norm_(layout.vector(norm, width)),
        width_(width),
        spec_(spec) {}

  void read(Program& program, ResidualStream& stream, bf16* x) const override {
    stream.mix(program, mix_norm_, direction_, spec_.eps, spec_.starts_block, x);
    program.add(NormOp{norm_, spec_.eps, stream.tokens(), width_, x, width_, x, width_});
  }
  void write(Program& /*program*/, ResidualStream& stream, const bf16* y) const override { stream.add(y, 1); }

 private:
  const float *mix_norm_, *direction_, *norm_;
  int width_;
  AttentionResidualSpec spec_;
};

}  // namespace

std::unique_ptr<Residual> Residual::make(Layout& layout, const std::string& prefix, Site site,
                                         const ModelSpec& model, const ResidualSpec& spec) {
  const auto by_site = [&](const std::string& mixer, const std::string& ffn, const std::string& output) {
    return prefix + (site == Site::mixer ? mixer : site == Site::ffn ? ffn : output);
  };
  const std::string norm = by_site(model.layer_names.mixer_norm, model.layer_names.ffn_norm, "norm");
  return std::visit(Overloaded{
                        [&](const PreNormSpec& own) -> std::unique_ptr<Residual> {
                          return std::make_unique<PreNorm>(
                              layout.gain(norm, model.hidden_size, own.zero_centred), own);
                        },
                        [&](AttentionResidualSpec own) -> std::unique_ptr<Residual> {
                          own.starts_block &= site == Site::mixer;
                          return std::make_unique<AttentionResidual>(
                              layout, by_site("self_attention_res", "mlp_res", "output_attn_res"), norm,
                              model.hidden_size, own);
                        },
                    },
                    spec);
}

ResidualStream::ResidualStream(Program& program, int tokens, const int* order, const bf16* rows, int width,
                               float scale)
    : next_{.tokens = tokens,
            .width = width,
            .x = rows,
            .x_stride = width,
            .y_stride = width,
            .residual = program.buffers().take<float>(max<size_t>(tokens, 2) * width),
            .x_scale = scale,
            .token_ids = order},
      spare_row_(next_.residual + width) {}

void ResidualStream::add(const bf16* rows, float scale) {
  next_.x = rows;
  next_.x_scale = scale;
}

void ResidualStream::mix(Program& program, const float* norm, const float* direction, float eps, bool save,
                         bf16* x) {
  EX_ASSERT(saved_.size() <= MixResiduals::kMaxSaved && !next_.earlier_residual);
  MixResiduals job{.tokens = next_.tokens,
                   .width = next_.width,
                   .eps = eps,
                   .norm = norm,
                   .direction = direction,
                   .x = next_.x,
                   .x_scale = next_.x_scale,
                   .token_ids = std::exchange(next_.token_ids, nullptr),
                   .stream = next_.residual,
                   .saved_count = static_cast<int>(saved_.size()),
                   .y = x};
  std::ranges::copy(saved_, job.saved);
  if (save) {
    job.save_to = program.buffers().take<bf16>(size_t{1} * next_.tokens * next_.width);
    saved_.push_back(job.save_to);
  }
  program.add(job);
}

void ResidualStream::read(Program& program, const float* weight, float eps, bf16* x) {
  next_.weight = weight;
  next_.eps = eps;
  next_.y = x;
  program.add(next_);
  for (const auto& [rows, stride] : std::exchange(taps_, {}))
    program.add(TapStream{next_.residual, next_.tokens, next_.width, rows, stride});
  next_.token_ids = nullptr;
  // A single token's stream alternates between two rows. Every thread block of the next GEMV can then repeat
  // the norm for itself, since none overwrites what another has yet to read.
  if (next_.tokens == 1) {
    next_.earlier_residual = next_.residual;
    std::swap(next_.residual, spare_row_);
  }
}

}  // namespace expertly
