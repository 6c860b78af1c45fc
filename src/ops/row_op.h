// Light operations between a layer's GEMMs. Like a job, each is written once, for a team: ops/rows.h has
// their run_task(). Unlike a job, none writes weights, so on a GPU the next GEMM may fetch its own meanwhile.
#pragma once

#include <variant>

#include "ops/ngram_op.h"
#include "ops/sandwich_op.h"
#include "ops/streams_op.h"

namespace expertly {

using RowOp = std::variant<MixStreamsOp, CollapseStreamsOp, InjectStreamsOp, ActivateLowRankOp, GateStreamsOp,
                           LookUpNgramsOp, GateNgramsOp, ConvolveStreamsOp, KeepInputsOp, SandwichOp,
                           JoinBranchesOp, ScaleChoicesOp, CapLogitsOp, AbsorbKeysOp>;

}  // namespace expertly
