// Reads a report's events for the dispatcher. Most take a shortcut, and never reach Python.
#pragma once

#include <tuple>
#include <unordered_map>

#include "shortcut.h"

namespace expertly::python {

class EventReader {
 public:
  using HeldRun = std::tuple<nb::list, nb::bytes, std::vector<int64_t>, nb::bytes>;

  // The request's tokens take this way until one cannot. Its TextStream must not be used until it closes.
  void open_shortcut(int64_t request, const Shortcut& shortcut);
  void close_shortcut(int64_t request);

  void begin(Report& report);

  // The next event that has no shortcut, with the run of tokens that was held back before it.
  std::optional<std::pair<Generated, std::optional<HeldRun>>> next();

  // Hands out and removes a report's events, up to the first that has no shortcut.
  void take_shortcuts(Report& report);

 private:
  struct Cursor {  // into a report's briefs, and into its events in full
    size_t brief = 0, event = 0;
  };

  void follow_shortcuts(const Report& report, Cursor& cursor);
  Shortcut* find(size_t place, int64_t request);
  void prefetch_window(std::span<const Brief> briefs, size_t first);
  bool try_shortcut(size_t place, const Brief& event, Experts experts);
  std::optional<HeldRun> run_before(size_t event);

  std::unordered_map<int64_t, Shortcut> open_;
  std::vector<std::pair<int64_t, Shortcut*>> last_found_;  // by place in a report
  Report report_;
  Cursor next_;
  size_t next_run_ = 0;
};

}  // namespace expertly::python
