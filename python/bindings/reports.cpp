#include "reports.h"

#include <algorithm>
#include <utility>

#include "bindings.h"
#include "engine/request.h"

namespace expertly::python {
namespace {

// Of each event.
std::vector<int64_t> requests_of(const Report& report) {
  std::vector<int64_t> requests(report.briefs.size());
  std::ranges::transform(report.briefs, requests.begin(), &Brief::request);
  return requests;
}

std::vector<int64_t> ended_by(const Report& report) {
  std::vector<int64_t> requests;
  for (const Generated& event : report.events) {
    if (event.finish != Finish::running) requests.push_back(event.request);
  }
  return requests;
}

// Throws what LLM::submit would for this request.
void check_request(std::vector<int> prompt, const SamplingParams& params, int vocab_size,
                   std::vector<int> end_tokens, int max_context) {
  make_sequence(std::move(prompt), params, {.vocab_size = vocab_size, .end_tokens = std::move(end_tokens)},
                max_context);
}

}  // namespace

void extend(Report& report, Report& later) {
  for (auto& [place, run] : std::exchange(later.runs, {}))
    report.runs.emplace_back(report.events.size() + place, std::move(run));
  std::ranges::move(later.events, std::back_inserter(report.events));
  later.events.clear();
  std::ranges::copy(std::exchange(later.briefs, {}), std::back_inserter(report.briefs));
  report.stats = later.stats;
}

void bind_reports(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def(nb::init<EngineStats>())
      .def_prop_ro("stats", [](const Report& report) { return report.stats; })
      .def_prop_ro("requests", &requests_of)
      .def_ro("all_held", &Report::all_held)
      .def_prop_ro("ended", &ended_by)
      .def("extend", &extend)
      .def("pack", [](const Report& report) { return bytes_of(report.pack() + kReportMark); })
      .def_static("unpack",
                  [](const nb::bytes& bytes) { return Report::unpack({bytes.c_str(), bytes.size()}); });
  module.def("with_unfinished", &with_unfinished);
  module.def("check_request", &check_request);
}

}  // namespace expertly::python
