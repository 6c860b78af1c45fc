#pragma once

#include <memory>

#include "config/model_spec.h"
#include "model/step.h"
#include "weights/layout.h"

namespace expertly {

// The block of a layer through which tokens see each other. Each kind is one file in mixers/, whose
// constructor declares its weights, their cuts across ranks, and its caches.
class Mixer {
 public:
  virtual ~Mixer() = default;

  // Lists the operations from x to y, both [step.tokens, hidden_size]. They end with y whole on every rank.
  virtual void emit(Program& program, const Step& step, const bf16* x, bf16* y) const = 0;

  // Its kind and sizes, for people.
  virtual std::string describe() const = 0;
};

// `layer` is the prefix of the layer's tensors.
std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const GqaSpec& spec);
std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const MlaSpec& spec);
std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const CompressedSpec& spec);
std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const DeltaNetSpec& spec);
std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const KdaSpec& spec);
std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const MambaSpec& spec);

// For a draft whose attention reads more than it writes. `prefix` is that of the mixer's own tensors.
std::unique_ptr<Mixer> make_gqa(Layout& layout, const std::string& prefix, int input_width, int output_width,
                                const GqaSpec& spec, DType kv_dtype = DType::bf16);

// For a spec whose keys are its values.
std::unique_ptr<Mixer> make_tied_gqa(Layout& layout, const std::string& prefix, int hidden,
                                     const GqaSpec& spec, DType kv_dtype);

}  // namespace expertly
