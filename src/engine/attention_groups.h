// Data-parallel attention, as one rank's engine sees it. Each group has its own requests, scheduler and
// cache, and all step together, since every step needs every rank's experts.
//
// Before each step the ranks meet. Each group tells the others what its last step gave, and the shape of its
// next. So every rank returns every request's events, and its caller need not know of the groups.
#pragma once

#include "engine/balancer.h"
#include "engine/step_inputs.h"
#include "ranks/ranks.h"

namespace expertly {

class AttentionGroups {
 public:
  struct Plan {
    StepShape shape{};            // with no tokens if the group has nothing to do
    std::optional<int> drafts{};  // that it would like in the step after
  };

  // `stats` are those of an idle group.
  AttentionGroups(const Ranks& ranks, const EngineStats& stats);

  // True if this rank's group is to run it.
  bool place(const Sequence& sequence);
  void remove(int64_t request) { balancer_.remove(request); }
  void remove_all() { balancer_.remove_all(); }
  void flush();
  bool busy() const { return balancer_.busy(); }

  // Takes this group's events, and returns those of all. It waits for the other ranks.
  std::vector<Generated> meet(const Plan& plan, const EngineStats& stats, std::vector<Generated> events);

  // What the last meeting settled: each group's step, unless none has work.
  std::span<const StepShape> shapes() const { return shapes_; }
  std::optional<int> drafts() const { return drafts_; }  // alike in all groups, so that graphs can be used

  EngineStats stats() const;

  // Over the groups. It waits for the other ranks.
  std::vector<int64_t> sum(std::vector<int64_t> counts) const;

 private:
  std::vector<std::string> gather(std::string_view own) const;

  Ranks ranks_;
  Balancer balancer_;
  std::vector<EngineStats> stats_;
  std::vector<StepShape> shapes_;
  std::optional<int> drafts_;
};

}  // namespace expertly
