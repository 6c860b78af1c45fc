// The router's product for a few tokens, with the norm before it. Nothing can be fetched until it has
// finished, so it has a kernel of its own, with the fewest steps from a token to its logits.
#pragma once

#include "backends/hopper/tiles.h"
#include "expertly/tensor.h"
#include "ops/ops.h"

namespace expertly::hopper::router {

// Whether it can run a router_product(), and is the quickest for it.
bool suits(const LinearOp& product);

// Whether it can also make the product's x.
bool takes_in(const LinearOp& product, const NormOp& norm);

// `norm` may be null.
void launch(const LinearOp& product, const NormOp* norm, Stream stream);

}  // namespace expertly::hopper::router
