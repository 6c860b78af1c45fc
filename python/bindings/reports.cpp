// What steps give, on its way to Python from an engine in this process or from ranks in others.
#include <algorithm>
#include <utility>

#include "bindings.h"
#include "engine/report.h"
#include "engine/request.h"

namespace expertly::python {
namespace {

// Each id has one int for good, so that a token takes no memory but its place in the list.
nb::list list_of_ids(const std::vector<int>& tokens) {
  static std::vector<PyObject*> ints;
  auto list = nb::steal<nb::list>(PyList_New(std::ssize(tokens)));
  if (!list.is_valid()) throw nb::python_error();
  for (Py_ssize_t place = 0; const size_t token : tokens) {
    if (token >= ints.size()) ints.resize(token + 1);
    if (!ints[token]) ints[token] = nb::int_(token).release().ptr();
    PyList_SET_ITEM(list.ptr(), place++, Py_NewRef(ints[token]));
  }
  return list;
}

// By the place of the event that follows each.
nb::dict runs_of(const Report& report) {
  nb::dict runs;
  for (const auto& [place, run] : report.runs) {
    runs[nb::int_(place)] = nb::make_tuple(list_of_ids(run.tokens), bytes_of(run.logprobs),
                                           run.weight_versions, bytes_of(run.experts));
  }
  return runs;
}

std::vector<int64_t> ended_by(const Report& report) {
  std::vector<int64_t> requests;
  for (const Generated& event : report.events) {
    if (event.finish != Finish::running) requests.push_back(event.request);
  }
  return requests;
}

void extend(Report& report, Report& later) {
  for (auto& [place, run] : std::exchange(later.runs, {}))
    report.runs.emplace_back(report.events.size() + place, std::move(run));
  std::ranges::move(later.events, std::back_inserter(report.events));
  later.events.clear();
  report.stats = later.stats;
}

// Throws what LLM::submit would for this request.
void check_request(std::vector<int> prompt, const SamplingParams& params, int vocab_size,
                   std::vector<int> end_tokens, int max_context) {
  make_sequence(std::move(prompt), params, {.vocab_size = vocab_size, .end_tokens = std::move(end_tokens)},
                max_context);
}

}  // namespace

void bind_reports(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def(nb::init<EngineStats>())
      .def_prop_ro("stats", [](const Report& report) { return report.stats; })
      .def("take_events", [](Report& report) { return std::exchange(report.events, {}); })
      .def_prop_ro("runs", &runs_of)
      .def_ro("all_held", &Report::all_held)
      .def_prop_ro("ended", &ended_by)
      .def("extend", &extend)
      .def("__getstate__", [](const Report& report) { return bytes_of(report.pack()); })
      .def("__setstate__", [](Report& report, const nb::bytes& bytes) {
        new (&report) Report(Report::unpack({bytes.c_str(), bytes.size()}));
      });
  module.def("with_unfinished", &with_unfinished);
  module.def("check_request", &check_request);
}

}  // namespace expertly::python
