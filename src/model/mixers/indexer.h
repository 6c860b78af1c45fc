#pragma once

#include "model/mixers/compressor.h"

namespace expertly {

// Chooses the blocks of tokens that attention sees, by scoring small keys of its own. Every rank holds all of
// it, so they choose alike with no exchange.
class Indexer {
 public:
  // Its queries come from the mixer's query latent, of this width. Qwen's come from x.
  Indexer(Layout& layout, const std::string& prefix, int hidden, int query_latent, const IndexerSpec& spec);

  // The result lies in the caller's scope, or in the step's `chosen`. With only_caches it only writes keys.
  Selection emit(Program& program, const Step& step, const bf16* x, Rows query_latent = {}) const;

  std::string describe() const;

 private:
  Compressor::Shape declare_deepseek(Layout& layout, const std::string& prefix, int hidden);
  Compressor::Shape declare_qwen(Layout& layout, const std::string& prefix, int hidden);
  Compressor::Shape declare_compressed(Layout& layout, const std::string& prefix, int hidden);

  IndexerSpec spec_;
  SideBySide inputs_;
  int key_column_ = 0, gate_column_ = 0;
  std::optional<int> weight_column_;
  std::optional<Weights> query_up_;
  HeadRule query_rule_;
  Compressor keys_;
};

// DeepSeek-V4's, for its indexers and its attention alike. The last elements of an entry rotate.
Compressor::Shape declare_compressor(Layout& layout, const std::string& prefix, int block, int width,
                                     bool overlaps, float eps, const Rope& rope);

}  // namespace expertly
