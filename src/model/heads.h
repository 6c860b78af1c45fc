// How attention is split over ranks. Each rank runs it as if the model had only that rank's heads.
#pragma once

#include "config/model_spec.h"
#include "weights/layout.h"

namespace expertly {

struct Heads {
  Share queries, keys;

  // Where a cut would pass through a block of scales, or through a norm, the parts are fewer and larger.
  static Heads of(const AttentionSpec& whole, int granule, int rank, int ranks);
  static Heads of(const Layout& layout, const ModelSpec& model);

  ModelSpec narrowed(ModelSpec model) const;

  // Says where the matrices that one layer has just declared lie in the checkpoint's.
  void locate(SlotTable& table, const std::string& prefix, const AttentionSpec& whole) const;
};

}  // namespace expertly
