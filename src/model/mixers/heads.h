// How attention's heads are split over ranks.
#pragma once

#include "config/model_spec.h"
#include "ranks/share.h"

namespace expertly {

struct Heads {
  Share queries, keys;

  // Where a cut would pass through a block of scales, or through a norm, the parts are fewer and larger.
  static Heads of(const GqaSpec& whole, int granule, int rank, int ranks);
};

// One rank's heads, when matrices have `width` rows for each and may be cut only at multiples of `granule`.
Share share_of_heads(int heads, int width, int granule, int rank, int ranks);

}  // namespace expertly
