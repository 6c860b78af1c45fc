// The residual stream, and the schemes by which blocks read it and add to it.
#pragma once

#include <memory>

#include "config/model_spec.h"
#include "weights/layout.h"

namespace expertly {

// One pass's stream, in float32. An addition waits for the next read, so that the two are one operation.
class ResidualStream {
 public:
  // The stream starts as `scale` times each token's row of the embedding.
  ResidualStream(Program& program, int tokens, const int* token_ids, const Weights& embedding, float scale)
      : ResidualStream(program, tokens, token_ids, reinterpret_cast<const bf16*>(embedding.codes),
                       embedding.cols, scale) {}

  // The same for any rows, of which token t has row order[t].
  ResidualStream(Program& program, int tokens, const int* order, const bf16* rows, int width,
                 float scale = 1);

  int tokens() const { return next_.tokens; }

  // The rows must last until the next read.
  void add(const bf16* rows, float scale);

  // The next read also copies the stream to these rows.
  void tap(bf16* rows, int64_t stride) { taps_.emplace_back(rows, stride); }

  // x = rms_norm(stream) * weight.
  void read(Program& program, const float* weight, float eps, bf16* x);

  // x = a softmax mix of the stream and of its saved states. With `save`, the stream then joins those.
  void mix(Program& program, const float* norm, const float* direction, float eps, bool save, bf16* x);

  // The same three for a SandwichOp, which can make several inputs at once.
  void add_normed(const bf16* rows, const float* gain, const float* scalar);
  void also_read(const SandwichOp::Output& output);
  void read_sandwiched(Program& program, const float* gain, float eps, bf16* x);

  // A wide scheme has these in place of the one stream, and does its own additions. The first call takes
  // their buffers, so it must come outside any scope that ends before the pass does.
  struct Wide {
    Streams streams;
    StreamWeights* weights;
  };
  Wide widen(Program& program);
  Addend take_addend();

  // Copies a wide scheme's streams, as its last read saw them.
  void copy_streams(Program& program, bf16* rows);

 private:
  float* in_place();  // the stream, for an operation that overwrites it
  void emit_taps(Program& program);

  NormOp next_;
  SandwichOp sandwich_;
  std::optional<Wide> wide_;
  float* other_buffer_;  // see read()
  std::vector<const bf16*> saved_;
  std::vector<std::pair<bf16*, int64_t>> taps_;
};

class Residual {
 public:
  virtual ~Residual() = default;

  // What reads the stream.
  enum class Site : uint8_t { mixer, ffn, output };

  struct Place {
    const std::string& prefix;
    Site site;
    const ModelSpec& model;

    // The tensor's name, given its ending at each site.
    std::string name(const std::string& mixer, const std::string& ffn, const std::string& output) const {
      return prefix + (site == Site::mixer ? mixer : site == Site::ffn ? ffn : output);
    }
    std::string norm() const {
      return name(model.layer_names.mixer_norm, model.layer_names.ffn_norm, "norm");
    }
  };

  // `prefix` is that of the layer's tensors, or for the output that of the model's.
  static std::unique_ptr<Residual> make(Layout& layout, const std::string& prefix, Site site,
                                        const ModelSpec& model, const ResidualSpec& spec);

  // Makes the block's input, and takes its output.
  virtual void read(Program& program, ResidualStream& stream, bf16* x) const = 0;
  virtual void write(Program& program, ResidualStream& stream, const bf16* y) const = 0;
};

// Each of these is one file in residuals/.
std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place,
                                        const SandwichSpec& spec);
std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place, const HyperSpec& spec);
std::unique_ptr<Residual> make_residual(Layout& layout, const Residual::Place& place,
                                        const GatedResidualSpec& spec);

}  // namespace expertly
