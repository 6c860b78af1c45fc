#pragma once

#include "backends/hopper/backend.h"

namespace expertly::mega {

// The MoE layer in one kernel. Every other operation is hopper's.
class MegaBackend : public hopper::HopperBackend {
 public:
  using HopperBackend::run;
  using HopperBackend::scratch_bytes;
  using HopperBackend::why_not;

  // Tests and benchmarks may fix the form, and the number of thread blocks.
  explicit MegaBackend(std::optional<hopper::Form> form = {}, std::optional<int> blocks = {})
      : HopperBackend(form), blocks_(blocks) {}

  std::string_view name() const override { return "mega"; }
  std::string why_not(const ExpertsOp& op) const override;
  bool reaches_peers() const override { return true; }

  size_t scratch_bytes(const ExpertsOp& op) const override { return scratch_bytes(MoeOp{.experts = op}); }
  size_t scratch_bytes(const MoeOp& op) const override;

  void run(const ExpertsOp& op, Context context) const override { run(MoeOp{.experts = op}, context); }
  void run(const MoeOp& op, Context context) const override;

 protected:
  hopper::Form form_for(const ExpertsOp& op) const;

 private:
  std::optional<int> blocks_;
};

}  // namespace expertly::mega
