#pragma once

#include <map>

#include "checkpoint/safetensors.h"
#include "weights/coverage.h"
#include "weights/layout.h"
#include "weights/parking.h"
#include "weights/tie.h"
#include "weights/writer.h"

namespace expertly {

// A model's or a layer's weights: allocated once, never moved, and written only by refits. Loading is
// the first refit. With several ranks, each step of a refit fails on all of them or on none.
class WeightStore {
 public:
  using Build = std::function<void(Layout&)>;

  // Calls `build` to measure, allocates, and calls it again. Only the second call's pointers are real.
  WeightStore(Device device, const Backend& backend, const FormatChooser& formats, const Build& build,
              Ranks ranks = {});

  // A whole refit, whose coverage is checked before anything is written.
  void replace(std::span<const Incoming> tensors, bool partial, const Progress& progress = {});
  void fill_randomly();

  // Throws what a refit would for these tensors' names and shapes, and if they are `whole`, for their gaps.
  void check(std::span<const Incoming> tensors, bool whole) const;

  // The steps of a refit; see Refit.
  void begin(bool partial);
  void load(std::span<const Incoming> bucket);
  void commit();
  void abandon(const std::string& reason) noexcept;

  // Throws, and says why, unless the weights are all of one committed state.
  void require_ready() const;
  bool refitting() const { return open_; }

  // Both give the weights' memory back. After wake(), parked weights are as they were; dropped ones need a
  // refit.
  void sleep();
  void park();
  void wake(const std::function<void()>& meanwhile);  // which runs while parked weights cross the bus

  int64_t version() const { return version_; }
  size_t bytes() const { return weights_.size(); }
  const SlotTable& table() const { return table_; }
  std::map<std::string, uint64_t> checksums() const;

 private:
  std::vector<Write> plan(std::span<const Incoming> tensors);
  void close();
  void write(const std::vector<Write>& writes, const Progress& progress);

  Device device_;
  const Backend& backend_;
  Ranks ranks_;
  Memory weights_, kept_;
  Handle host_;  // of the tables, which sleep() does not give back
  SlotTable table_;
  std::vector<Job> derivations_;
  std::optional<Coverage> coverage_;
  Parking parking_;
  bool parked_ = false;

  // Only during a refit.
  std::optional<Writer> writer_;
  std::optional<TiedHead> tied_head_;
  bool open_ = false, partial_ = false;

  int64_t version_ = -1;
  std::string cause_ = "its weights have not all been loaded";  // of the gaps
  std::string gaps_;
};

}  // namespace expertly
