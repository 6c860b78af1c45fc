#pragma once

#include "model/draft_model.h"

namespace expertly {

// The one decoder that every family uses: an embedding, layers, a norm and the output head.
class Decoder {
 public:
  Decoder(Layout& layout, const ModelSpec& spec, const DraftSpec& draft = {});

  const ModelSpec& spec() const { return spec_; }
  const Backend& backend() const { return *backend_; }
  const Ranks& ranks() const { return ranks_; }
  const std::vector<Layer>& layers() const { return layers_; }
  const std::vector<CacheSpec>& caches() const { return caches_; }
  const Weights& output_head() const { return head_; }
  const DraftModel* draft() const { return draft_.get(); }
  int experts_per_token() const;  // over all layers

  // Lists a forward pass, from the step's token ids to its `hidden`, and its `taps` if a draft reads any.
  void emit(Program& program, Step step) const;

  // The logits, [rows, vocab], of the given tokens of that pass.
  void emit_head(Program& program, const Step& step, const int* tokens, int rows, float* logits) const;

 private:
  const Backend* backend_;
  Ranks ranks_;
  ModelSpec spec_;
  Weights embedding_, head_;
  std::vector<Layer> layers_;
  std::unique_ptr<Residual> final_norm_;
  std::unique_ptr<DraftModel> draft_;
  std::vector<CacheSpec> caches_;
};

}  // namespace expertly
