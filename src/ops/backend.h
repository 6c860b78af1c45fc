#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "formats/quantize.h"
#include "formats/transfer.h"
#include "ops/attention_op.h"
#include "ops/ops.h"
#include "ops/rank_jobs.h"
#include "ops/row_jobs.h"
#include "ops/sample_op.h"
#include "ops/step_jobs.h"

namespace expertly {

using Job = std::variant<Convert, Measure, QuantizeFp8, JobBatch<QuantizeFp8>, QuantizeFourBit, SplitPair,
                         StoreCodes, StoreGroupScales, Resmooth, Absorb, FillRandom, Checksum, WeighInputs,
                         AddRows, FeedTokens, ReportExperts, OwnExperts, SumRows, ListPromptSlots>;

// Where an operation runs, and the memory that it may overwrite (aligned as by a Carver).
struct Context {
  Stream stream = nullptr;
  std::byte* scratch = nullptr;
};

// The operations on one kind of hardware. They allocate no device memory and never wait for the stream,
// so a CUDA graph can hold them. A token's result never depends on the other tokens, except in attention
// without batch_invariant.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;

  // Empty if the backend can do it. Only formats and sizes are read.
  virtual std::string why_not(const Weights& weights) const = 0;
  virtual std::string why_not(const AttentionOp& op) const = 0;
  virtual std::string why_not(const ExpandedAttentionOp& op) const = 0;
  virtual std::string why_not(const NormOp& /*op*/) const { return {}; }
  virtual std::string why_not(const ExpertsOp& /*op*/) const { return {}; }  // beyond its two matrices

  // Whether it needs weights of this format to be `scattered`.
  virtual bool scatters(Format /*format*/) const { return false; }

  // Whether it runs a MoeOp that has peers.
  virtual bool reaches_peers() const { return false; }

  // Enough for this many tokens or fewer. Only formats and sizes are read.
  virtual size_t scratch_bytes(const LinearOp& op) const = 0;
  virtual size_t scratch_bytes(const RouteOp& op) const = 0;
  virtual size_t scratch_bytes(const ExpertsOp& op) const = 0;
  virtual size_t scratch_bytes(const AttentionOp& op) const = 0;

  virtual void run(const LinearOp& op, Context context) const = 0;
  virtual void run(const RouteOp& op, Context context) const = 0;
  virtual void run(const ExpertsOp& op, Context context) const = 0;
  virtual void run(const NormOp& op, Context context) const = 0;
  virtual void run(const RopeOp& op, Context context) const = 0;
  virtual void run(const AttentionOp& op, Context context) const = 0;
  virtual void run(const ExpandedAttentionOp& op, Context context) const = 0;  // needs its absorbed scratch
  virtual void run(const SampleOp& op, Context context) const = 0;
  virtual void run(const Job& job, Stream stream) const = 0;

  // Made of the operations above, unless a backend has a better way.
  virtual size_t scratch_bytes(const MlpOp& op) const;
  virtual size_t scratch_bytes(const MoeOp& op) const;
  virtual void run(const NormedLinearOp& op, Context context) const;  // with the product's scratch
  virtual void run(const MlpOp& op, Context context) const;
  virtual void run(const MoeOp& op, Context context) const;
  virtual void run(const RopeAttentionOp& op, Context context) const;
};

const Backend& cpu_backend();
const Backend& cuda_backend();  // for every GPU from Ampere on

// The rest run on Hopper alone.
bool is_hopper(Device device);
const Backend& hopper_backend();
const Backend& mega_backend();
const Backend& fastest_gpu_backend();  // hopper or mega, call by call; the two give the same bits

}  // namespace expertly
