#pragma once

#include <string>
#include <string_view>

#include "ops/program.h"

namespace expertly {

// Where an operation runs, and the memory that it may overwrite (aligned as by a Carver).
struct Context {
  Stream stream = nullptr;
  std::byte* scratch = nullptr;
};

// The operations on one kind of hardware. They allocate no memory and never wait for the stream, so a CUDA
// graph can hold them. A token's result never depends on the other tokens, except in attention without
// batch_invariant.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;

  // Empty if the backend can run it. Only formats and sizes are read.
  virtual std::string why_not(const Op& op) const = 0;

  // Whether it needs weights of this format to be `scattered`.
  virtual bool scatters(Format /*format*/) const { return false; }

  // Whether it runs a MoeOp that has peers.
  virtual bool reaches_peers() const { return false; }

  // Enough for this many tokens or fewer, fused or not. Only formats and sizes are read.
  virtual size_t scratch_bytes(const Op& op) const = 0;

  // In order. Neighbours may be fused into one kernel, which changes no bit of their results.
  virtual void launch(std::span<const Instruction> instructions, Stream stream) const = 0;

  std::string why_not(const Weights& weights) const { return why_not(LinearOp{weights}); }
  size_t scratch_bytes(const Program& program) const {
    return program.scratch_bytes([&](const Op& op) { return scratch_bytes(op); });
  }
  void run(const Program& program, Stream stream) const { launch(program.instructions(), stream); }
  void run(Op op, Context context) const {
    const Instruction only{std::move(op), context.scratch};
    launch({&only, 1}, context.stream);
  }
  void run(const Job& job, Stream stream) const { run(Op(job), Context{stream}); }
};

// For a backend that has no better way: these operations as the simpler ones that they are made of.
Program parts_of(const MlpOp& op, std::byte* scratch = nullptr);
Program parts_of(const MoeOp& op, std::byte* scratch = nullptr);

const Backend& cpu_backend();
const Backend& cuda_backend();  // for every GPU from Ampere on

// The rest run on Hopper alone.
bool is_hopper(Device device);
const Backend& hopper_backend();
const Backend& mega_backend();
const Backend& fastest_gpu_backend();  // hopper or mega, call by call; the two give the same bits

}  // namespace expertly
