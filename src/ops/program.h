// A step, or one call of a layer, as a flat list of operations in stream order.
#pragma once

#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "core/carver.h"
#include "formats/quantize.h"
#include "formats/transfer.h"
#include "ops/add_one.h"
#include "ops/attention_op.h"
#include "ops/draft_jobs.h"
#include "ops/fetch_bytes.h"
#include "ops/fp8_cache.h"
#include "ops/look_up_experts.h"
#include "ops/mix.h"
#include "ops/ops.h"
#include "ops/rank_jobs.h"
#include "ops/recurrent.h"
#include "ops/row_jobs.h"
#include "ops/row_op.h"
#include "ops/sample_op.h"
#include "ops/sparse.h"
#include "ops/step_jobs.h"

namespace expertly {

// Operations that are written once, for a team, and need no kernel of their own.
using Job = std::variant<Convert, Measure, QuantizeFp8, JobBatch<QuantizeFp8>, QuantizeFourBit, SplitPair,
                         StoreCodes, StoreGroupScales, Resmooth, Absorb, FillRandom, Checksum, WeighInputs,
                         AddRows, LookUpExperts, FetchBytes, BeginStep, AcceptTokens, ReportExperts,
                         LookUpDrafts, BeginDraftRound, DraftBlock, FollowStep, TapStream, SpreadLogits,
                         OwnExperts, SumRows, ListPromptSlots, DecodePromptPages, AddOne, MixResiduals>;

// Work that something other than the backend puts in the stream: a collective, or a copy.
struct HostOp {
  std::function<void(Stream)> enqueue;
};

using Op = std::variant<LinearOp, NormOp, MlpOp, RouteOp, ExpertsOp, MoeOp, RopeOp, AttentionOp,
                        ExpandedAttentionOp, HeadsOp, PoolOp, SelectOp, SparseAttentionOp, RecurrentOp,
                        GateOp, SampleOp, RowOp, Job, HostOp>;

struct Instruction {
  Op op;
  std::byte* scratch;  // what the operation may overwrite, aligned as by a Carver
};

// Its scratch is a stack: the buffers that live between operations, and above them each operation's own.
// Like a Carver, with no memory it only measures, so the code that lists the operations also sizes them.
class Program {
 public:
  // Frees the buffers that were taken during its life.
  class Scope {
   public:
    explicit Scope(Program& program) : buffers_(program.buffers_), before_(buffers_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { buffers_ = before_; }

   private:
    Carver& buffers_;
    Carver before_;
  };

  explicit Program(std::byte* scratch = nullptr) : buffers_(scratch), start_(buffers_.rest()) {}

  Carver& buffers() { return buffers_; }
  void add(Op op) { instructions_.push_back({std::move(op), buffers_.rest()}); }
  void clear() { instructions_.clear(); }
  std::span<const Instruction> instructions() const { return instructions_; }

  // Notes that another batch of the same size could need this much above the buffers.
  void reserve(size_t bytes) { reserved_ = max(reserved_, buffers_.used() + bytes); }

  // `bytes_of` gives an operation's own scratch.
  template <class BytesOf>
  size_t scratch_bytes(const BytesOf& bytes_of) const {
    size_t most = reserved_;
    for (const auto& [op, scratch] : instructions_) most = max<size_t>(most, scratch - start_ + bytes_of(op));
    return most;
  }

 private:
  Carver buffers_;
  std::byte* start_;
  size_t reserved_ = 0;
  std::vector<Instruction> instructions_;
};

}  // namespace expertly
