#pragma once

#include <variant>

#include "model/mixer.h"
#include "model/ngram_embedding.h"
#include "model/parallel_ffn.h"

namespace expertly {

// A mixer and then a feed-forward block, each inside the layer's residual scheme. It may have only one of the
// two.
class Layer {
 public:
  // `prefix` begins the names of its tensors, such as "model.layers.3." or a draft head's "mtp.layers.0.".
  Layer(Layout& layout, const std::string& prefix, const ModelSpec& model, const LayerSpec& spec);

  // `y` has room for a block's output, and must last until the stream's next read. A layer with experts
  // leaves their ids, [tokens, top_k], in `experts`.
  void emit(Program& program, const Step& step, ResidualStream& stream, bf16* y, int* experts) const;

  const Mixer* mixer() const { return mixer_.get(); }
  const MoeBlock* moe() const;

 private:
  void emit_experts(Program& program, const Step& step, const bf16* x, bf16* y, int* experts) const;

  std::optional<NgramEmbedding> ngram_;
  std::unique_ptr<Residual> mixer_residual_;
  std::unique_ptr<Mixer> mixer_;
  std::unique_ptr<Residual> ffn_residual_;
  std::variant<std::monostate, Mlp, MoeBlock, ParallelFfn> ffn_;
  const int* hash_table_ = nullptr;  // [vocabulary, top_k]: each token's experts, if its id decides them
};

}  // namespace expertly
