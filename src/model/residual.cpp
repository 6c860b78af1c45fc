#include "model/residual.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace expertly {
namespace {

constexpr int kAlternatingTokens = 64;  // the most for which a GPU fuses a norm into a GEMM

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

std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place,
                                        const PreNormSpec& spec) {
  return std::make_unique<PreNorm>(layout.gain(place.norm(), place.model.hidden_size, spec.zero_centred),
                                   spec);
}

std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place,
                                        AttentionResidualSpec spec) {
  spec.starts_block &= place.site == Residual::Site::mixer;
  return std::make_unique<AttentionResidual>(layout,
                                             place.name("self_attention_res", "mlp_res", "output_attn_res"),
                                             place.norm(), place.model.hidden_size, spec);
}

}  // namespace

std::unique_ptr<Residual> Residual::make(Layout& layout, const std::string& prefix, Site site,
                                         const ModelSpec& model, const ResidualSpec& spec) {
  const Place place{prefix, site, model};
  return std::visit([&](const auto& own) { return make_residual(layout, place, own); }, spec);
}

ResidualStream::ResidualStream(Program& program, int tokens, const int* order, const bf16* rows, int width,
                               float scale)
    : next_{.tokens = tokens,
            .width = width,
            .x = rows,
            .x_stride = width,
            .y_stride = width,
            .residual =
                program.buffers().take<float>(size_t{1} * (tokens + min(tokens, kAlternatingTokens)) * width),
            .x_scale = scale,
            .token_ids = order},
      other_buffer_(next_.residual + int64_t{tokens} * width) {
  next_.spare = program.buffers().take<std::byte>(next_.spare_bytes());
}

void ResidualStream::add(const bf16* rows, float scale) {
  next_.x = rows;
  next_.x_scale = scale;
}

void ResidualStream::mix(Program& program, const float* norm, const float* direction, float eps, bool save,
                         bf16* x) {
  EX_ASSERT(saved_.size() <= MixResiduals::kMaxSaved);
  MixResiduals job{.tokens = next_.tokens,
                   .width = next_.width,
                   .eps = eps,
                   .norm = norm,
                   .direction = direction,
                   .x = next_.x,
                   .x_scale = next_.x_scale,
                   .token_ids = std::exchange(next_.token_ids, nullptr),
                   .stream = in_place(),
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
  emit_taps(program);
  next_.token_ids = nullptr;
  // A few tokens' stream alternates between two buffers. Every thread block of the next GEMM can then repeat
  // the norm for itself, since none overwrites what another has yet to read.
  if (next_.tokens <= kAlternatingTokens) {
    next_.earlier_residual = next_.residual;
    std::swap(next_.residual, other_buffer_);
  }
}

float* ResidualStream::in_place() {
  if (std::exchange(next_.earlier_residual, nullptr)) std::swap(next_.residual, other_buffer_);
  return next_.residual;
}

void ResidualStream::emit_taps(Program& program) {
  for (const auto& [rows, stride] : std::exchange(taps_, {}))
    program.add(TapStream{next_.residual, next_.tokens, next_.width, rows, stride});
}

void ResidualStream::add_normed(const bf16* rows, const float* gain, const float* scalar) {
  add(rows, 1);
  sandwich_.y_gain = gain;
  sandwich_.scalar = scalar;
}

void ResidualStream::also_read(const SandwichOp::Output& output) {
  auto* spare = std::ranges::find(sandwich_.outputs, nullptr, &SandwichOp::Output::x);
  EX_ASSERT(spare != std::end(sandwich_.outputs));
  *spare = output;
}

void ResidualStream::read_sandwiched(Program& program, const float* gain, float eps, bf16* x) {
  also_read({x, gain});
  SandwichOp op = std::exchange(sandwich_, SandwichOp());
  op.tokens = next_.tokens;
  op.width = next_.width;
  op.eps = eps;
  op.y = take_addend();
  op.stream = in_place();
  program.add(op);
  emit_taps(program);
}

ResidualStream::Wide ResidualStream::widen(Program& program) {
  const size_t tokens = next_.tokens;
  if (!wide_) {
    wide_ = {
        {next_.tokens, next_.width, program.buffers().take<float>(tokens * Streams::kCount * next_.width)},
        program.buffers().take<StreamWeights>(tokens)};
  }
  return *wide_;
}

void ResidualStream::copy_streams(Program& program, bf16* rows) {
  const Streams streams = widen(program).streams;
  const int all = Streams::kCount * streams.width;
  program.add(TapStream{streams.data, streams.tokens, all, rows, all});
}

Addend ResidualStream::take_addend() {
  return {std::exchange(next_.x, nullptr), std::exchange(next_.token_ids, nullptr), next_.x_scale};
}

}  // namespace expertly
